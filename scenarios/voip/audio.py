"""The audio that a phone plays, and the check of what its peer recorded.

The speech is seeded noise, in levels that G.711 carries exactly. So every 20 ms frame is unique,
and is recognised on its own, whichever others were lost or late.
"""

import io
import random
import struct
import wave
from dataclasses import dataclass

from swtpm_timing.errors import Refused

RATE_HZ = 8000
FRAMES_PER_S = 50
FRAME_BYTES = 2 * RATE_HZ // FRAMES_PER_S
WAV_HEADER_BYTES = 44
ENOUGH_FRAMES = 25

_SILENCE = bytes(FRAME_BYTES)
# The loud half of G.711's mu-law levels, as 16-bit samples.
_LEVELS = [
    struct.pack("<h", sign * ((8 * step + 132 << segment) - 132))
    for sign in (1, -1)
    for segment in range(4, 8)
    for step in range(16)
]


@dataclass(frozen=True)
class Speech:
    samples: bytes

    @classmethod
    def of(cls, speaker: str, seconds: int) -> "Speech":
        return cls(b"".join(random.Random(speaker).choices(_LEVELS, k=seconds * RATE_HZ)))

    def wav(self) -> bytes:
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
            writer.writeframes(self.samples)
        return file.getvalue()

    def recognise(self, recording: bytes) -> int:
        """Count this speech's frames in a WAV file. Refuse one with too few, or any other sound."""
        heard = set(_frames(recording[WAV_HEADER_BYTES:])) - {_SILENCE}
        if garbled := heard - set(_frames(self.samples)):
            raise Refused(f"{len(garbled)} frames of audio are not what was said")
        if len(heard) < ENOUGH_FRAMES:
            raise Refused(f"{len(heard)} frames of audio arrived, of at least {ENOUGH_FRAMES}")
        return len(heard)


def _frames(samples: bytes) -> list[bytes]:
    starts = range(0, len(samples) - FRAME_BYTES + 1, FRAME_BYTES)
    return [samples[start : start + FRAME_BYTES] for start in starts]

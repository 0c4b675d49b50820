import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scenarios.voip import audio
from swtpm_timing.errors import Refused

SPEECH = audio.Speech.of("alice", 2)
HEADER = SPEECH.wav()[: audio.WAV_HEADER_BYTES]
SILENCE = bytes(audio.FRAME_BYTES)


def frames(numbers, speech=SPEECH):
    size = audio.FRAME_BYTES
    return b"".join(speech.samples[number * size : (number + 1) * size] for number in numbers)


def test_a_whole_recording_has_every_frame():
    assert SPEECH.recognise(SPEECH.wav()) == 100


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.integers(0, 99), min_size=audio.ENOUGH_FRAMES, unique=True))
def test_loss_disorder_repeats_and_gaps_do_not_fail_the_check(arrived):
    recording = HEADER + frames(arrived) + SILENCE + frames(arrived[:3]) + b"cut short"
    assert SPEECH.recognise(recording) == len(arrived)


@pytest.mark.parametrize(
    ("samples", "reason"),
    [
        (b"", "0 frames of audio arrived"),
        (SILENCE * 100, "0 frames of audio arrived"),
        (frames([7] * 100), "1 frames of audio arrived"),
        (frames(range(100), audio.Speech.of("bob", 2)), "100 frames of audio are not what"),
        (SPEECH.samples[:-1] + b"\0", "1 frames of audio are not what"),
    ],
    ids=["nothing", "silence", "one frame", "another speaker", "one changed byte"],
)
def test_any_other_sound_fails_it(samples, reason):
    with pytest.raises(Refused, match=f"^{reason}"):
        SPEECH.recognise(HEADER + samples)

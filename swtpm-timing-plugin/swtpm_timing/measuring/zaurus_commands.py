"""The work of the TPM 1.2 commands in table 1 of Aaraj et al., as the meter sees it."""

import hashlib
from dataclasses import replace

from swtpm_timing import profiles
from swtpm_timing.pricing import Work
from swtpm_timing.tpm import public_rsa, swtpm
from swtpm_timing.tpm.tpm12 import (
    WELL_KNOWN_SECRET,
    KeyBlob,
    Ordinal,
    Tpm12,
    Usage,
    key_template,
    sized,
)
from swtpm_timing.tpm.wire import u16, u32

USUAL_BITS = 2048
USUAL_DATA_BYTES = 20

_DATA = bytes(USUAL_DATA_BYTES)
_ONE_PCR = u16(3) + b"\0\x08\0"


class Workload:
    """Runs the commands once on a swtpm, and keeps their work."""

    def __init__(self) -> None:
        with swtpm.started("1.2", profiles.find("instant")) as running:
            _send_all(Tpm12(running.connection))
            works = [replace(record.work, idle_ms=0.0) for record in running.trace]
        # The first of each, so that a later command's helpers do not replace it.
        self._works = {(work.command, work.variant): work for work in reversed(works)}

    def work(
        self, command: str, bits: int = USUAL_BITS, data_bytes: int = USUAL_DATA_BYTES
    ) -> Work:
        """Return a command's work, resized where libtpms refuses the size.

        It seals only under 2048 bits, and signs no more bytes than the key has.
        """
        variant = f"rsa{bits}"
        work = self._works.get((command, variant)) or self._works.get((command, ""))
        if not work:
            usual = self._works[command, f"rsa{USUAL_BITS}"]
            ops = {op.replace(str(USUAL_BITS), str(bits)): n for op, n in usual.ops.items()}
            work = replace(usual, variant=variant, ops=ops)
        return replace(work, in_bytes=work.in_bytes + data_bytes - USUAL_DATA_BYTES)


def _send_all(tpm: Tpm12) -> None:
    endorsement_key = tpm.create_endorsement_key()
    tpm.call(Ordinal.READ_PUBEK, _DATA)
    tpm.take_ownership(endorsement_key)
    tpm.call(Ordinal.GET_CAPABILITY, u32(5) + sized(u32(0x103)))  # the manufacturer
    tpm.get_random(USUAL_DATA_BYTES)
    tpm.extend(11, _DATA)
    tpm.pcr_read(11)
    tpm.unseal(tpm.srk, tpm.seal(tpm.srk, _DATA))
    _use_identity(tpm, endorsement_key)
    for bits in (2048, 1024, 512):
        signing = tpm.load_key(tpm.create_wrap_key(Usage.SIGNING, bits))
        tpm.sign(signing, _DATA)
        tpm.call(Ordinal.GET_PUB_KEY, handles=[signing.handle], sessions=[tpm.oiap()])
        tpm.call(Ordinal.EVICT_KEY, handles=[signing.handle])
        blob = tpm.create_wrap_key(Usage.BIND, bits)
        loaded = tpm.call(Ordinal.LOAD_KEY, blob.whole, [tpm.srk.handle], [tpm.oiap()])
        binding = replace(signing, handle=loaded.number(4))
        tpm.unbind(binding, blob.bind(b"x"))
        tpm.flush_key(binding)


def _use_identity(tpm: Tpm12, endorsement_key: bytes) -> None:
    sessions = [tpm.oiap(), tpm.osap()]
    parameters = sessions[1].hide(WELL_KNOWN_SECRET) + _DATA + key_template(Usage.IDENTITY)
    reply = tpm.call(Ordinal.MAKE_IDENTITY, parameters, sessions=sessions).rest
    blob = KeyBlob.parse(reply[: -len(sized(bytes(256)))])  # less the identity binding
    key = tpm.load_key(blob)
    aes_key = u32(6) + u16(1) + u16(16) + bytes(16)
    credential = public_rsa.tpm12_encrypt(
        endorsement_key, aes_key + hashlib.sha1(blob.public).digest()
    )
    tpm.call(Ordinal.ACTIVATE_IDENTITY, sized(credential), [key.handle], [tpm.oiap(), tpm.oiap()])
    tpm.call(Ordinal.QUOTE, _DATA + _ONE_PCR, [key.handle], [tpm.oiap()])
    tpm.call(Ordinal.QUOTE_2, _DATA + _ONE_PCR + b"\0", [key.handle], [tpm.oiap()])
    tpm.flush_key(key)

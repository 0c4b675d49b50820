"""With libtpms's own limits, a persona refuses just what libtpms does, and with its code."""

from dataclasses import replace

import pytest

from swtpm_timing import profiles
from swtpm_timing.options import Options
from swtpm_timing.profiles.persona import Persona
from swtpm_timing.tpm import capabilities, swtpm
from swtpm_timing.tpm.connection import code_of
from swtpm_timing.tpm.tpm2 import (
    EMPTY,
    EMPTY_PASSWORD,
    NULL,
    NULL_HIERARCHY,
    OWNER,
    SHA256,
    Code,
    Tpm2,
    sized,
)
from swtpm_timing.tpm.wire import frame, u8, u16, u32

INDEX, OWNER_ACCESS, WRITE_ALL = 0x1000001, 0x20002, 0x1000
PASSWORD = u32(len(EMPTY_PASSWORD)) + EMPTY_PASSWORD


def define(index, size, attributes=OWNER_ACCESS):
    public = sized(u32(index) + SHA256 + u32(attributes) + EMPTY + u16(size))
    return frame(0x8002, Code.NV_DefineSpace, u32(OWNER) + PASSWORD + EMPTY + public)


def on_index(code, parameters):
    return frame(0x8002, code, u32(OWNER) + u32(INDEX) + PASSWORD + parameters)


def with_password(size):
    session = u32(0x40000009) + EMPTY + u8(0) + sized(b"x" * size)
    return frame(0x8002, 0x13D, u32(16) + u32(len(session)) + session)


def requests(values, over):
    """Each is at one of these limits, or `over` it."""
    buffer, nv, digest = (
        values[one] + over for one in ("input_buffer", "nv_buffer_max", "max_digest")
    )
    return {
        "hash": frame(0x8001, Code.Hash, sized(bytes(buffer)) + SHA256 + u32(NULL_HIERARCHY)),
        "write": on_index(Code.NV_Write, sized(bytes(nv)) + u16(0)),
        "read": on_index(Code.NV_Read, u16(nv) + u16(0)),
        "index": define(INDEX + 1, values["nv_index_max"] + over),
        "write all": define(INDEX + 2, nv, OWNER_ACCESS | WRITE_ALL),
        "password": with_password(digest),
        "auth": frame(0x8001, Code.HashSequenceStart, sized(b"x" * digest) + NULL),
    }


def answers(running, values, over):
    size = values["nv_buffer_max"] + 1
    for request in (define(INDEX, size), on_index(Code.NV_Write, sized(b"x") + u16(0))):
        assert code_of(running.connection.transmit(request)) == 0
    return {k: code_of(running.connection.transmit(v)) for k, v in requests(values, over).items()}


@pytest.mark.parametrize("over", [0, 1])
def test_smaller_limits_answer_as_libtpms_does_at_its_own(over):
    with swtpm.started("2.0") as stock:
        persona = capabilities.persona(Tpm2(stock.connection), "libtpms")
        expected = answers(stock, persona.values, over)
    smaller = {"input_buffer": 600, "nv_buffer_max": 500, "nv_index_max": 900, "max_digest": 48}
    limited = Persona.of(persona.lists, persona.values | smaller, "a test")
    chip = replace(profiles.find("instant"), persona=limited)
    with swtpm.started("2.0", chip, Options(persona=True)) as running:
        assert answers(running, smaller, over) == expected
    assert not over or all(expected.values())

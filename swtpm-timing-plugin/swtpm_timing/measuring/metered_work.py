"""The work of each TPM 2.0 test, as the meter saw it when the shipped profiles were made."""

from collections.abc import Mapping

import msgspec

from swtpm_timing._support import paths
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.pricing import Work

FILE = paths.DATA / "measurements" / "work.jsonl"


def load() -> dict[Test, Work]:
    lines = msgspec.json.Decoder(tuple[str, Work]).decode_lines(FILE.read_bytes())
    return {Test(work.command, parameters): work for parameters, work in lines}


def dumps(works: Mapping[Test, Work]) -> bytes:
    return msgspec.json.Encoder().encode_lines(
        [(test.parameters, work) for test, work in works.items()]
    )

"""Reads what wolfTPM's benchmark printed."""

import re
from pathlib import Path

from swtpm_timing.errors import InputError
from swtpm_timing.measuring.algtest import results
from swtpm_timing.measuring.algtest.results import MAX_MS, BenchmarkRun, Timing
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.tpm.capabilities import Chip

_NUMBER = r"(\d{1,9}(?:[.,]\d{1,9})?)"
_OPERATION = re.compile(
    rf"(rsa|ecc|ecdsa|ecdhe) (\d{{3,4}}) ([a-z ]+?) (\d{{1,9}}) ops took .{{1,20}} avg {_NUMBER} ms"
)
_RATE = re.compile(rf"([a-z0-9-]+) \S+ \w+ took .{{1,20}} seconds, {_NUMBER} (bytes|kb|mb)/s")
_CHIP = re.compile(r"Mfg (\w{1,4})\b.{0,20}?, Vendor (.{0,16}?), Fw ([\d.]{1,20})")
_UNITS = {"bytes": 1, "kb": 1 << 10, "mb": 1 << 20}
_OPERATIONS = {
    "key gen": "Create key={key}",
    "public": "RSA_Encrypt key={key};scheme=NULL;bytes=256",
    "private": "RSA_Decrypt key={key};scheme=NULL;bytes=256",
    "pub oaep": "RSA_Encrypt key={key};scheme=OAEP;bytes=32",
    "priv oaep": "RSA_Decrypt key={key};scheme=OAEP;bytes=32",
    "sign": "Sign key={key};scheme=ECDSA;bytes=32",
    "verify": "VerifySignature key={key};scheme=ECDSA;bytes=32",
    "agree": "ECDH_KeyGen key={key}",
}


def is_its_output(text: str) -> bool:
    return any(_OPERATION.search(line) or _RATE.search(line) for line in _lines(text))


def read(path: Path, text: str) -> BenchmarkRun:
    if re.search("wolfCrypt Benchmark|Cycles per byte|^(MD5|CHACHA) ", text, re.I | re.M):
        raise InputError(
            f"{path}: this is wolfCrypt's benchmark, which times a CPU; give what wolfTPM's"
            " examples/bench printed"
        )
    named = _CHIP.search(text)
    run = BenchmarkRun(
        Chip("2.0", *named.groups()) if named else Chip("2.0"), tool="wolfTPM's benchmark"
    )
    for number, line in enumerate(_lines(text), 1):
        place = f"{path}: line {number}"
        if found := _OPERATION.search(line):
            family, bits, what, count, mean = found.groups()
            key = f"RSA-{bits}" if family == "rsa" else f"ECC-NIST_P{bits}"
            name = _OPERATIONS.get(what, "").format(key=key)
            result = Timing(results.decimal(mean, place), int(count))
        elif found := _RATE.search(line):
            name, size = _bulk_test(found[1])
            rate = results.decimal(found[2], place) * _UNITS[found[3]]
            result = Timing(1000 * size / rate if rate else 0, 1)
        elif " took " in line:
            name, result = "", Timing(1, 1)
        else:
            continue
        if not 0 < result.mean_ms <= MAX_MS:
            raise InputError(f"{place}: this cannot be the time of a command")
        if name:
            run.add(Test.named(name), result, place)
        else:
            run.unknown.append(line)
    return run


def _lines(text: str) -> list[str]:
    return [" ".join(line[:200].lower().split()) for line in text.splitlines()]


def _bulk_test(name: str) -> tuple[str, int]:
    """Return the test, and how many bytes each of its commands takes."""
    if name == "rng":
        return "GetRandom bytes=32", 32
    if re.fullmatch("sha(1|256|384|512)", name):
        return f"SequenceUpdate hash={name.upper()};bytes=1024", 1024
    if found := re.fullmatch(r"(aes-\d{3})-(cbc|cfb|ctr)-(enc|dec)", name):
        how = f"key={found[1].upper()};mode={found[2].upper()};dir={found[3]}rypt"
        return f"EncryptDecrypt2 {how};bytes=1024", 1024
    return "", 1

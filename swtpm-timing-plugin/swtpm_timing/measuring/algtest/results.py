"""What one run of a benchmark found, and the rows, numbers and test names of its files.

Every form gives a command and then the same words: ["RSA", "2048", "0x0014"] for a signature.
"""

import csv
import io
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from swtpm_timing._support.formats import read_text
from swtpm_timing.errors import InputError, blamed
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.tpm import capabilities
from swtpm_timing.tpm.capabilities import Chip
from swtpm_timing.tpm.tpm2 import ALGORITHMS, CURVES

MAX_MS = 3.6e6
ALGTEST = "tpm2-algtest"


_BYTES = {
    "GetRandom": 32,
    "Sign": 32,
    "VerifySignature": 32,
    "RSA_Encrypt": 64,
    "RSA_Decrypt": 64,
    "Hash": 256,
    "HMAC": 256,
    "EncryptDecrypt": 256,
}
COMMANDS = (*_BYTES, "Create", "ZGen", "ECDH_KeyGen", "ECDH_ZGen")
MAX_BYTES = 1024

_SPELLINGS = {command.lower(): command for command in COMMANDS}


# Windows has no colon in its file names, and each unzip program puts something else there.
_FILE_NAME = re.compile(
    rf"Perf_({'|'.join(sorted(COMMANDS, key=len, reverse=True))})(?:(?:%3A|[\W_])(.*))?",
    re.IGNORECASE,
)
_COLUMNS = ("duration", "duration_extra", "return_code")


@dataclass(frozen=True)
class Timing:
    """The calls of one test that succeeded. Only detail/ has their `samples_ms`."""

    mean_ms: float
    count: int
    samples_ms: Sequence[float] = ()


@dataclass
class BenchmarkRun:
    """`failed` are the tests that never succeeded; `unknown` those whose names were not known.

    `properties` and `lists` are the chip's answers to TPM2_GetCapability. Only detail/ has them.
    """

    chip: Chip = field(default_factory=lambda: Chip("2.0"))
    results: dict[Test, Timing] = field(default_factory=dict)
    failed: list[Test] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    properties: dict[str, int] = field(default_factory=dict)
    lists: dict[str, list[str]] = field(default_factory=dict)
    tool: str = ALGTEST

    def add(self, test: Test, result: Timing, place: str) -> None:
        if test in self.results or test in self.failed:
            raise InputError(f"{place}: {test} is given twice; import one run at a time")
        if result.count:
            self.results[test] = result
        else:
            self.failed.append(test)


def rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each row that is not empty, and where it is."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield f"{path}: line {reader.line_num}", cells
    except csv.Error as error:
        raise InputError(f"{path}: line {reader.line_num}: {error}") from None


def delimiter_after(label: str, text: str) -> str | None:
    """Return the separator that follows a label which the file is known to have."""
    found = re.search(rf"""{label}["' ]*([;,\t|])""", text, re.IGNORECASE)
    return found[1] if found else None


def decimal(text: str, place: str) -> float:
    """Read a number that has a decimal point or a decimal comma, and no other separator."""
    if not re.fullmatch(r"(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][-+]?\d\d?)?", text):
        raise InputError(f"{place}: must be a plain number such as 56.17, not {text!r:.40}")
    return float(text.replace(",", "."))


def identified(command: str, words: Sequence[str], size: int | None = None) -> Test | None:
    """Return the test, or None if it is not known."""
    command = _SPELLINGS.get(command.lower(), "")
    try:
        parameters = _parameters(command, [word.upper() for word in words])
    except (KeyError, ValueError):
        return None
    if command in _BYTES:
        if size is not None and size > MAX_BYTES:
            return None
        parameters += f";bytes={size or _BYTES[command]}"
    return Test(f"TPM2_{'ZGen_2Phase' if command == 'ZGen' else command}", parameters.lstrip(";"))


def first_phase(test: Test) -> Test | None:
    """Return the command that goes before this one, whose time is in the extra column."""
    if test.command == "TPM2_Sign" and test.get("scheme") == "ECDAA":
        return Test("TPM2_Commit", f"key={test.get('key')};scheme=ECDAA")
    if test.command == "TPM2_ZGen_2Phase":
        return Test("TPM2_EC_Ephemeral", test.parameters)
    return None


def _parameters(command: str, words: list[str]) -> str:
    match command, words:
        case "GetRandom", []:
            return ""
        case "HMAC", ([] | ["SHA-256"]):
            return "hash=SHA256"
        case "Hash", [algorithm]:
            return f"hash={_name(algorithm)}"
        case "EncryptDecrypt", [cipher, bits, mode, ("ENCRYPT" | "DECRYPT") as direction]:
            return f"key={_name(cipher)}-{int(bits)};mode={_name(mode)};dir={direction.lower()}"
        case (("Create" | "ECDH_KeyGen" | "ECDH_ZGen"), key):
            return f"key={_key(key)}"
        case (
            ("Sign" | "VerifySignature" | "RSA_Encrypt" | "RSA_Decrypt" | "ZGen"),
            [*key, scheme],
        ):
            return f"key={_key(key)};scheme={_name(scheme)}"
    raise KeyError(command)


def _key(words: list[str]) -> str:
    match words:
        case ["HMAC" | "KEYEDHASH"]:
            return "HMAC-SHA256"
        case ["RSA", bits]:
            return f"RSA-{int(bits)}"
        case ["SYMCIPHER", cipher, bits]:
            return f"{_name(cipher)}-{int(bits)}"
        case ["ECC", curve] | [curve]:
            return f"ECC-{_name(curve, CURVES)}"
    raise KeyError(words)


def _name(number: str, names: Mapping[str, int] = ALGORITHMS) -> str:
    return {value: name for name, value in names.items()}[int(number, 0)]


def files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[Pp]erf_*.[Cc][Ss][Vv]"))


def read(folder: Path) -> BenchmarkRun:
    with blamed(folder):
        properties = capabilities.getcap_properties(_capability(folder, "properties-fixed"))
    lists = {
        k: capabilities.getcap_list(k, _capability(folder, name))
        for k, name in capabilities.GETCAP_FILES.items()
    }
    run = BenchmarkRun(Chip.from_properties(properties), properties=properties, lists=lists)
    for path in files(folder):
        named = _FILE_NAME.fullmatch(path.stem)
        test = named and identified(named[1], named[2].split("_") if named[2] else [])
        if not test:
            run.unknown.append(path.name)
            continue
        times, extra_times = _samples(path)
        run.add(test, _result(times), str(path))
        if (first := first_phase(test)) and extra_times:
            run.add(first, _result(extra_times), str(path))
    return run


def _result(samples_ms: list[float]) -> Timing:
    return Timing(statistics.fmean(samples_ms or [0]), len(samples_ms), samples_ms)


def _samples(path: Path) -> tuple[list[float], list[float]]:
    """Return the times of the calls that succeeded, and those of the commands before them."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path}: the file is empty; copy it again, or remove it")
    delimiter = delimiter_after(r"(?:duration|return.code)", text) or ","
    lines = rows(path, text, delimiter)
    headers = (["_".join(cell.lower().split()) for cell in row] for _, row in lines)
    header = next((row for row in headers if {"duration", "return_code"} <= set(row)), None)
    if not header or any(header.count(column) > 1 for column in _COLUMNS):
        raise InputError(f"{path}: expected one column `duration` and one `return_code`")
    times, extra_times, widths = [], [], []
    for place, row in lines:
        values = dict(zip(header, row, strict=False))
        code = values.get("return_code", "")
        if not re.fullmatch("(0x)?[0-9a-f]+", code, re.IGNORECASE) or any(row[len(header) :]):
            raise InputError(f"{place}: does not fit the columns; the file is cut off or damaged")
        widths.append(len(code))
        if int(code, 16) == 0:
            times.append(_milliseconds(values, "duration", place))
            if not times[-1]:
                raise InputError(f"{place}: duration: is 0 for a call that succeeded")
            extra_times.append(_milliseconds(values, "duration_extra", place))
    if len(widths) > 1 and widths[-1] < min(widths[:-1]) and not text.endswith("\n"):
        raise InputError(f"{path}: the last line is cut off; copy the file again")
    return times, extra_times if all(extra_times) else []


def _milliseconds(values: dict[str, str], column: str, place: str) -> float:
    time_ms = 1000 * decimal(values.get(column, "0"), f"{place}: {column}")
    if time_ms > MAX_MS:
        raise InputError(f"{place}: {column}: {values[column]} seconds is more than an hour")
    return time_ms


def _capability(folder: Path, name: str) -> str:
    """Return what `tpm2_getcap NAME` printed. The file's prefix depends on the tool's version."""
    return "".join(map(read_text, sorted(folder.glob(f"*{name}.txt"))))

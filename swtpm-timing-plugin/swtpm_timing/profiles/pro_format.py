"""Reads the `.pro` files of Gunupudi and Tate's simulator: seven names, each with a time."""

import re
from pathlib import Path

from swtpm_timing._support.formats import MAX_NUMBER, read_text
from swtpm_timing.errors import InputError, suggestion
from swtpm_timing.profiles.model import Cost, Profile

# Each variable's op, and how many of the variable's units make one such op.
_VARIABLES = {
    "overconst": ("command", 1),
    "overinrate": ("in_byte", 1),
    "overoutrate": ("out_byte", 1),
    "decrypt": ("rsa_decrypt_2048", 1),
    "encrypt": ("rsa_encrypt_2048", 1),
    "sign": ("rsa_sign_2048", 1),
    "hashrate": ("sha1_block", 64),
}

# A comma separates pairs, unless a digit follows it: that may be a decimal comma, and is refused.
_PAIR = re.compile(r"([^\s:=;,]+)[\s:=]*((?:[^\s;,]|,\d)*)")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def read(path: Path) -> Profile:
    costs: dict[str, Cost] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        content = line.partition("#")[0]
        if not costs and _is_title(content):
            continue
        for name, value in _PAIR.findall(content):
            place = f"{path}: line {number}: {name:.40}"
            if name.lower() not in _VARIABLES:
                raise InputError(f"{place}: unknown key{suggestion(name.lower(), _VARIABLES)}")
            op, units = _VARIABLES[name.lower()]
            if op in costs:
                raise InputError(f"{place}: given twice")
            time_ms = _milliseconds(value, place) * units
            costs[op] = Cost(time_ms, "derived", f"{name.lower()} in {path.name}")
    missing = [name for name, (op, _) in _VARIABLES.items() if op not in costs]
    if missing:
        raise InputError(f"{path}: missing {', '.join(missing)}; a .pro file gives all seven")
    return Profile(path.stem, costs, path=path)


def _is_title(line: str) -> bool:
    words = line.lower().split()
    return not re.search("[:=]", line) and not _VARIABLES.keys() & words


def _milliseconds(text: str, place: str) -> float:
    if not text:
        raise InputError(f"{place}: missing number")
    if not _NUMBER.fullmatch(text):
        raise InputError(f"{place}: must be a finite number such as 19.225, not {text!r:.40}")
    if float(text) < 0:
        raise InputError(f"{place}: must not be negative, but is {text}")
    if float(text) > MAX_NUMBER:
        raise InputError(f"{place}: must be finite and at most {MAX_NUMBER:.0f}, not {text:.40}")
    return float(text)

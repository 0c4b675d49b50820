"""Calls the plugin's own pricer (preload/price/), so that a price is worked out in one place."""

import ctypes
import itertools
import re
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from swtpm_timing._support import paths
from swtpm_timing.errors import Error, InputError

TPM_VERSIONS = ("1.2", "2.0")

BASES = ("measured", "derived", "assumed")
"""How well a cost is known, from the best to the worst."""

library = ctypes.CDLL(str(paths.PRICE_LIBRARY))


def _names(name_at: Callable[[int], bytes | None]) -> tuple[str, ...]:
    names = itertools.takewhile(bool, map(name_at, itertools.count()))
    return tuple(name.decode() for name in names if name)


for _function in (library.swtpm_timing_op_name, library.swtpm_timing_command_name):
    _function.argtypes = [ctypes.c_size_t]
    _function.restype = ctypes.c_char_p

library.swtpm_timing_name_of_code.argtypes = [ctypes.c_bool, ctypes.c_uint32, ctypes.c_char_p]
library.swtpm_timing_name_of_code.restype = None
library.swtpm_timing_ability_name.argtypes = [ctypes.c_int, ctypes.c_uint32, ctypes.c_char_p]
library.swtpm_timing_ability_name.restype = None

OPS = _names(library.swtpm_timing_op_name)
"""Every kind of work that has a cost."""

COMMANDS = _names(library.swtpm_timing_command_name)
"""The commands of both TPM versions, as traces name them."""

_OP_INDEX = {op: index for index, op in enumerate(OPS)}
_SPELLINGS = {command.lower(): command for command in COMMANDS}


def spelling_of(command: str) -> str | None:
    """Return a command's name as traces spell it, or None. It may be given by its code."""
    if code := re.fullmatch("(tpm2?)_(0x[0-9a-f]{8})", command.lower()):
        name = ctypes.create_string_buffer(64)
        library.swtpm_timing_name_of_code(code[1] == "tpm2", int(code[2], 16), name)
        return name.value.decode()
    return _SPELLINGS.get(command.lower())


def ability_name(kind: int, number: int) -> str:
    """Return the plugin's name for a number of one `enum kind` of preload/persona/persona.h."""
    name = ctypes.create_string_buffer(64)
    library.swtpm_timing_ability_name(kind, number, name)
    return name.value.decode()


def version_of(command: str) -> str:
    """Return the version of TPM that has a command, named as in traces."""
    return "2.0" if command.startswith("TPM2_") else "1.2"


class PackedWork(ctypes.Structure):
    _fields_ = (
        ("command", ctypes.c_char * 64),
        ("variant", ctypes.c_char * 64),
        ("rc", ctypes.c_uint32),
        ("template_id", ctypes.c_uint32),
        ("idle_ns", ctypes.c_int64),
        ("counts", ctypes.c_uint32 * len(OPS)),
    )


class _Charge(ctypes.Structure):
    _fields_ = (
        ("ns", ctypes.c_int64),
        ("assumed_ns", ctypes.c_int64),
        ("mean_ns", ctypes.c_int64),
        ("inflated_ns", ctypes.c_int64),
        ("mj", ctypes.c_double),
        ("basis", ctypes.c_int),
    )


library.swtpm_timing_pricer_new.argtypes = [ctypes.c_char_p, ctypes.POINTER(ctypes.c_size_t)]
library.swtpm_timing_pricer_new.restype = ctypes.c_void_p
library.swtpm_timing_pricer_free.argtypes = [ctypes.c_void_p]
library.swtpm_timing_pricer_free.restype = None
library.swtpm_timing_pricer_charge.argtypes = [ctypes.c_void_p, ctypes.POINTER(PackedWork)]
library.swtpm_timing_pricer_charge.restype = _Charge


@dataclass(frozen=True, slots=True)
class Work:
    """What one command did, as the meter saw it."""

    command: str
    in_bytes: int
    out_bytes: int
    ops: Mapping[str, int]
    variant: str = ""
    rc: int = 0
    template: str | None = None
    idle_ms: float = 0.0

    @property
    def counts(self) -> dict[str, int]:
        """How often each op occurs, the command itself and its bytes included."""
        return {"command": 1, "in_byte": self.in_bytes, "out_byte": self.out_bytes, **self.ops}


@dataclass(frozen=True, slots=True)
class Charge:
    time_ms: float
    energy_mj: float
    basis: str
    assumed_ms: float
    mean_ms: float
    inflated_ms: float


class Pricer:
    """Prices commands under the result of `compiler.compile_settings`.

    Like a running TPM it keeps its place in the seeded sequences, so give it a run in order.
    """

    def __init__(self, compiled: str) -> None:
        bad_line = ctypes.c_size_t()
        self.handle = library.swtpm_timing_pricer_new(compiled.encode(), bad_line)
        if not self.handle:
            raise Error(
                f"the plugin cannot read line {bad_line.value} of its settings; reinstall it"
            )
        weakref.finalize(self, library.swtpm_timing_pricer_free, self.handle)

    def charge(self, work: Work) -> Charge:
        charge = library.swtpm_timing_pricer_charge(self.handle, packed(work))
        parts_ms = (ns / 1e6 for ns in (charge.assumed_ns, charge.mean_ns, charge.inflated_ns))
        return Charge(charge.ns / 1e6, charge.mj, BASES[charge.basis], *parts_ms)


def packed(work: Work) -> PackedWork:
    result = PackedWork(
        work.command.encode()[:63],
        work.variant.encode()[:63],
        work.rc,
        int(work.template or "0", 16),
        round(work.idle_ms * 1e6),
    )
    counts = result.counts
    for op, count in work.counts.items():
        if op not in _OP_INDEX:
            raise InputError(f"{work.command} did work that this version cannot price: {op}")
        counts[_OP_INDEX[op]] = count
    return result

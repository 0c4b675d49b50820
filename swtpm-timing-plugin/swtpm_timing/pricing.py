"""Calls the plugin's own pricer (preload/price/), so that a price is worked out in one place."""

import ctypes
import itertools
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from swtpm_timing._support import paths
from swtpm_timing.errors import Error, InputError

TPM_VERSIONS = ("1.2", "2.0")

BASES = ("measured", "derived", "assumed")
"""How well a cost is known, from the best to the worst."""

_library = ctypes.CDLL(str(paths.PRICE_LIBRARY))


def _names(name_at: Callable[[int], bytes | None]) -> tuple[str, ...]:
    names = itertools.takewhile(bool, map(name_at, itertools.count()))
    return tuple(name.decode() for name in names if name)


for _function in (_library.swtpm_timing_op_name, _library.swtpm_timing_command_name):
    _function.argtypes = [ctypes.c_size_t]
    _function.restype = ctypes.c_char_p

_library.swtpm_timing_name_of_code.argtypes = [ctypes.c_bool, ctypes.c_uint32, ctypes.c_char_p]
_library.swtpm_timing_name_of_code.restype = None
_library.swtpm_timing_ability_name.argtypes = [ctypes.c_int, ctypes.c_uint32, ctypes.c_char_p]
_library.swtpm_timing_ability_name.restype = None

OPS = _names(_library.swtpm_timing_op_name)
"""Every kind of work that has a cost."""

COMMANDS = _names(_library.swtpm_timing_command_name)
"""The commands of both TPM versions, as traces name them."""

_OP_INDEX = {op: index for index, op in enumerate(OPS)}
_SPELLINGS = {command.lower(): command for command in COMMANDS}


def spelling_of(command: str) -> str | None:
    """Return a command's name as traces spell it, or None. It may be given by its code."""
    if code := re.fullmatch("(tpm2?)_(0x[0-9a-f]{8})", command.lower()):
        name = ctypes.create_string_buffer(64)
        _library.swtpm_timing_name_of_code(code[1] == "tpm2", int(code[2], 16), name)
        return name.value.decode()
    return _SPELLINGS.get(command.lower())


def ability_name(kind: int, number: int) -> str:
    """Return the plugin's name for a number of one `enum kind` of preload/persona/persona.h."""
    name = ctypes.create_string_buffer(64)
    _library.swtpm_timing_ability_name(kind, number, name)
    return name.value.decode()


class _Need(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int),
        ("id", ctypes.c_uint32),
        ("size", ctypes.c_uint32),
        ("rc", ctypes.c_uint16),
        ("is_evident", ctypes.c_bool),
    )


class _Needs(ctypes.Structure):
    _fields_ = (
        ("flags", ctypes.c_bool * 2),
        ("sessions", ctypes.c_void_p),
        ("sessions_size", ctypes.c_size_t),
        ("parameters", ctypes.c_void_p),
        ("parameters_size", ctypes.c_size_t),
        ("count", ctypes.c_size_t),
        ("list", _Need * 64),
    )


def parse_request(request: bytes) -> tuple[bytes, bytes, tuple[tuple[int, int, int], ...]]:
    """Return a TPM 2.0 command's sessions, its parameters, and each need's kind, id and size."""
    found = _Needs()
    _library.swtpm_timing_needs_read(request, ctypes.c_size_t(len(request)), ctypes.byref(found))
    needs = (one for one in found.list[: found.count] if not one.is_evident)
    return (
        ctypes.string_at(found.sessions, found.sessions_size),
        ctypes.string_at(found.parameters, found.parameters_size),
        tuple((one.kind, one.id, one.size) for one in needs),
    )


def version_of(command: str) -> str:
    """Return the version of TPM that has a command, named as in traces."""
    return "2.0" if command.startswith("TPM2_") else "1.2"


class _Work(ctypes.Structure):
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


_library.swtpm_timing_pricer_new.argtypes = [ctypes.c_char_p, ctypes.POINTER(ctypes.c_size_t)]
_library.swtpm_timing_pricer_new.restype = ctypes.c_void_p
_library.swtpm_timing_pricer_free.argtypes = [ctypes.c_void_p]
_library.swtpm_timing_pricer_free.restype = None
_library.swtpm_timing_pricer_charge.argtypes = [ctypes.c_void_p, ctypes.POINTER(_Work)]
_library.swtpm_timing_pricer_charge.restype = _Charge
_library.swtpm_timing_pricer_charge_all.argtypes = [
    *(ctypes.c_void_p, ctypes.POINTER(_Work), ctypes.c_size_t),
    *(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p),
]
_library.swtpm_timing_pricer_charge_all.restype = ctypes.c_bool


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


class Sequenced:
    """Many commands, ready for any pricer. `order` has each one's place among the `works`."""

    def __init__(self, works: Sequence[Work], order: Sequence[int], idle_ms: Sequence[float]):
        import numpy as np  # slow to load, and no TPM's start needs it

        self.works = (_Work * len(works))(*map(_packed, works))
        self.order = np.array(order, np.uint32)
        self.idle_ns = (np.array(idle_ms) * 1e6).round().astype(np.int64)
        self.charges = np.empty(len(order), np.dtype(_Charge))
        self.places = np.split(self.order.argsort(), np.bincount(self.order).cumsum()[:-1])


class Pricer:
    """Prices commands under the result of `compiler.compile_settings`.

    Like a running TPM it keeps its place in the seeded sequences, so give it a run in order.
    """

    def __init__(self, compiled: str) -> None:
        bad_line = ctypes.c_size_t()
        self._handle = _library.swtpm_timing_pricer_new(compiled.encode(), bad_line)
        if not self._handle:
            raise Error(
                f"the plugin cannot read line {bad_line.value} of its settings; reinstall it"
            )
        weakref.finalize(self, _library.swtpm_timing_pricer_free, self._handle)

    def charge(self, work: Work) -> Charge:
        charge = _library.swtpm_timing_pricer_charge(self._handle, _packed(work))
        parts_ms = (ns / 1e6 for ns in (charge.assumed_ns, charge.mean_ns, charge.inflated_ns))
        return Charge(charge.ns / 1e6, charge.mj, BASES[charge.basis], *parts_ms)

    def charge_all(self, run: Sequenced) -> list[Any]:
        """Price the commands in order. Return an array of `struct charge` for each of the works."""
        order, idle_ns, charges = (one.ctypes.data for one in (run.order, run.idle_ns, run.charges))
        if not _library.swtpm_timing_pricer_charge_all(
            self._handle, run.works, len(run.works), order, idle_ns, len(run.order), charges
        ):
            raise MemoryError
        return [run.charges.take(places) for places in run.places]


def _packed(work: Work) -> _Work:
    result = _Work(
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

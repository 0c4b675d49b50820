"""The structures and functions of preload/price/totals.c and scan.c."""

from array import array
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_size_t,
    c_uint32,
    c_void_p,
)
from typing import Any

from swtpm_timing.pricing import BASES, library


class Ends(Structure):
    _fields_ = (("low", c_double), ("high", c_double))


Widths = Ends * len(BASES)


class Line(Structure):
    _fields_ = (
        ("charged_ms", c_double),
        ("assumed_ms", c_double),
        ("mean_ms", c_double),
        ("inflated_ms", c_double),
        ("charged_mj", c_double),
        ("basis", c_int),
    )


class Group(Structure):
    _fields_ = (
        ("widths", Widths),
        ("row", c_size_t),
        ("mean_ms", c_double),
        ("inflated_ms", c_double),
        ("basis", c_int),
    )


class Row(Structure):
    _fields_ = (
        ("charged_ms", c_double),
        ("max_ms", c_double),
        ("delivered_ms", c_double),
        ("charged_mj", c_double),
        ("range_ms", Ends),
        ("basis", c_int),
    )


class Batch(Structure):
    _fields_ = (
        ("count", c_size_t),
        ("group_of", c_void_p),
        ("delivered_ms", c_void_p),
        ("group_count", c_size_t),
        ("groups", POINTER(Group)),
    )


range_of = library.swtpm_timing_range
range_of.argtypes, range_of.restype = [POINTER(Ends), POINTER(Line)], Ends

add_recorded, add_repriced = library.swtpm_timing_add_recorded, library.swtpm_timing_add_repriced
add_recorded.argtypes = [POINTER(Row), POINTER(c_double), POINTER(Batch), *[c_void_p] * 3]
add_repriced.argtypes = add_recorded.argtypes
add_recorded.restype, add_repriced.restype = None, c_bool

COLUMNS = ("charged_ms", "assumed_ms", "charged_mj", "delivered_ms", "idle_ms")

scan = library.swtpm_timing_scan
scan.argtypes, scan.restype = [c_char_p, c_size_t, c_size_t, *[c_void_p] * 3], c_uint32


def address(column: "array[Any]") -> int:
    return column.buffer_info()[0]

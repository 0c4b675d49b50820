"""Traces of a real TPM: from a program that runs on it, or from tpm2-tss's capture of one."""

import statistics
import struct
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import msgspec

from swtpm_timing import profiles
from swtpm_timing.errors import Error, InputError
from swtpm_timing.launch import compiler
from swtpm_timing.measuring.inference import Holdings, Observer
from swtpm_timing.measuring.matching import match
from swtpm_timing.options import Options
from swtpm_timing.pricing import Charge, Work
from swtpm_timing.profiles import abilities
from swtpm_timing.profiles.store import real_chips
from swtpm_timing.tpm.connection import HEADER_SIZE, Connection, Relay, code_of
from swtpm_timing.tpm.tpm2 import CAPABILITY_PROPERTIES, MAKES_HANDLE, Code
from swtpm_timing.tpm.wire import Reader
from swtpm_timing.traces.export import write_trace
from swtpm_timing.traces.reader import FORMAT, Record, Trace, with_swaps

MAX_BLOCK_BYTES = 1 << 16
USUAL_CHIP = "infineon-slb9670"

# By what share of its time a profile may well be off, by basis; and a real time, by chance.
_DOUBTS = {"measured": 0.1, "derived": 0.3, "assumed": 2}
_NOISE_SHARE, _NOISE_MS = 0.02, 0.3
_SWAP_SIGNS = {"TPM2_ContextLoad": 1, "TPM2_ContextSave": -1}
_MAX_SAMPLES = 1000
_TPM_PORT, _LINK_IPV4 = 2321, 228
_MAX_OPEN_DEVICES = 1024
_LONGEST_S = 86400
_OWN_HANDLES = range(0x80000000, 0x800000FF)  # A resource manager hands out others.


def header_for(properties: Mapping[str, int], source: str) -> dict[str, Any]:
    """Return the header of a real TPM's trace. It names the nearest profile."""
    chip, nearest = "a TPM 2.0", USUAL_CHIP
    try:
        found = match(properties, (one for one in real_chips() if one.has_times))
        chip, nearest = found.chip, found.name
    except InputError:
        warnings.warn(f"the chip does not name itself, so {nearest} stands in for it", stacklevel=2)
    return {
        "format": FORMAT,
        "profile": nearest,
        "digest": f"of {chip}",
        "chip": chip,
        "recorded": source,
        "options": Options().pricing,
        "closes": True,
        "tpm_version": "2.0",
        "versions": {"swtpm-timing": version("swtpm-timing")},
    }


def nearest_profile(header: Mapping[str, Any]) -> profiles.Profile:
    return profiles.find(header["profile"])


class Observed(Relay):
    """An open device, each of whose commands becomes a record."""

    def __init__(
        self,
        inner: Connection,
        observer: Observer,
        note: Callable[[Record], object],
        *,
        is_managed: bool,
    ) -> None:
        super().__init__(inner)
        self._observer, self._note, self._held = observer, note, Holdings(is_managed)

    def _exchange(self, request: bytes) -> bytes:
        start = time.time()
        response = super()._exchange(request)
        self._note(self._observer.record(self._held, request, response, start, self.last_ms))
        return response


def import_capture(path: Path, file: TextIO) -> None:
    """Write the trace of a pcapng file. It is read twice, first for the chip and the device."""
    properties: dict[str, int] = {}
    is_managed, count, cuts = True, 0, list[str]()
    for _, request, response, _, _ in _exchanges(path, cuts.append):
        count += 1
        if code_of(request) == Code.GetCapability:
            properties |= _properties(response)
        elif code_of(request) in MAKES_HANDLE and int.from_bytes(response[10:14]) in _OWN_HANDLES:
            is_managed = False
    if not count:
        raise InputError(f"{path}: this capture holds no TPM 2.0 command with its response")

    def records() -> Iterator[Record]:
        observer, devices = Observer(), dict[bytes, Holdings]()
        for device, request, response, start, ms in _exchanges(path, lambda _: None):
            if device not in devices and len(devices) == _MAX_OPEN_DEVICES:
                del devices[next(iter(devices))]
            held = devices.setdefault(device, Holdings(is_managed))
            yield observer.record(held, request, response, start, ms)

    for cut in cuts:
        warnings.warn(
            f"{path}: {cut}; the trace has the {count} commands before that", stacklevel=2
        )
    write_trace(file, header_for(properties, "pcapng"), records(), is_whole=not cuts)


def _properties(response: bytes) -> dict[str, int]:
    reader, found = Reader(response[HEADER_SIZE:]), {}
    with suppress(Error):
        if (reader.take(1), reader.number(4))[1] == CAPABILITY_PROPERTIES:
            found = {reader.number(4): reader.number(4) for _ in range(reader.number(4))}
    return {name: found[number] for name, number in abilities.IDENTITY.items() if number in found}


class _Bounded:
    """A damaged block may claim any length."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.is_cut_off = False

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_BLOCK_BYTES:
            raise InputError(f"{self._file.name}: a block is over the limit of 64 KiB, or damaged")
        data = self._file.read(size)
        self.is_cut_off |= 0 < len(data) < size
        return data


def _exchanges(
    path: Path, note_cut: Callable[[str], None]
) -> Iterator[tuple[bytes, bytes, bytes, float, float]]:
    """Yield each command's device, request, response, start and milliseconds.

    The TCTI wraps each message in a TCP packet. Its addresses tell the open devices apart.
    """
    import dpkt  # slow to import

    if not path.is_file():
        raise InputError(f"{path}: there is no such file")
    waiting: dict[bytes, tuple[bytes, float]] = {}
    with path.open("rb") as file:
        source, packets = _Bounded(file), None
        try:
            packets = dpkt.pcapng.Reader(source)
            for at, packet in packets if packets.datalink() == _LINK_IPV4 else ():
                ip = dpkt.ip.IP(packet)
                if not isinstance(tcp := ip.data, dpkt.tcp.TCP) or tcp.data[:1] != b"\x80":
                    continue
                if tcp.dport == _TPM_PORT:
                    if len(waiting) == _MAX_OPEN_DEVICES:
                        del waiting[next(iter(waiting))]
                    waiting[ip.src + ip.dst] = tcp.data, at
                elif asked := waiting.pop(ip.dst + ip.src, None):
                    request, start = asked
                    if 0 <= start <= at < min(start + _LONGEST_S, 2**33):
                        yield ip.dst + ip.src, request, tcp.data, start, (at - start) * 1000
        except (dpkt.Error, ValueError, struct.error):
            if not packets:
                raise InputError(
                    f"{path}: this is no pcapng file of tpm2-tss's pcap TCTI"
                ) from None
            source.is_cut_off = True
        if source.is_cut_off:
            note_cut("it is cut off or damaged")


def corrected(all_traces: Sequence[Trace], name: str) -> profiles.Profile:
    """Return the nearest profile, with the times that real TPM's traces show for its commands.

    Each time may hide swaps, so all corrections are found together, by least squares. Where the
    times cannot tell a command from its swaps, the one that was less well known gives way.
    """
    import numpy as np

    base = nearest_profile(all_traces[0].header)
    pricer = compiler.pricer(base, Options(variance="mean"))
    stated: dict[tuple[str, str], tuple[Work, Charge]] = {}
    rows, timed_alone = [], set[tuple[str, str]]()
    for record, times_ms in _alike(all_traces):
        parts = [
            (one.work, pricer.charge(replace(one.work, idle_ms=0))) for one in with_swaps([record])
        ]
        keys = Counter((work.command, work.variant) for work, _ in parts if not work.rc)
        for work, charge in (part for part in parts if not part[0].rc):
            stated.setdefault((work.command, work.variant), (work, charge))
        if not record.swaps:
            timed_alone.update(keys)
        real_ms = statistics.median(times_ms)
        doubt_ms = (_NOISE_SHARE * real_ms + _NOISE_MS) / min(len(times_ms), 9) ** 0.5
        rows.append((keys, real_ms - sum(charge.time_ms for _, charge in parts), doubt_ms))
    if not stated:
        raise InputError(
            "these traces hold no command whose work is known and whose time is steady"
        )
    equations = [
        [keys[key] / doubt for key in stated] + [more / doubt] for keys, more, doubt in rows
    ]
    doubts_ms = {
        key: max(one.time_ms, 0.1) * _DOUBTS[one.basis] for key, (_, one) in stated.items()
    }
    equations += [[(key == other) / doubts_ms[key] for other in stated] + [0] for key in stated]
    # Most times hold as many loads as saves, and those two do much the same work.
    equations.append([_SWAP_SIGNS.get(key[0], 0) / _NOISE_MS / 10 for key in stated] + [0])
    table = np.array(equations)
    more_ms = np.linalg.lstsq(table[:, :-1], table[:, -1], rcond=None)[0].tolist()

    chip = all_traces[0].header["chip"]
    source = f"recorded on {chip}"
    commands = {}
    for (key, (work, charge)), more in zip(stated.items(), more_ms, strict=True):
        basis = "measured" if key in timed_alone else "derived"
        cost = profiles.Cost(round(max(charge.time_ms + more, 0.01), 3), basis, source)
        commands[key] = profiles.CommandTime(replace(work, template=None, idle_ms=0), cost)
    description = f"{base.name}, with {len(commands)} commands as {source}"
    commands = {**base.commands, **commands}
    return replace(
        base, name=name, description=description, path=None, parent=base, commands=commands
    )


def _alike(all_traces: Sequence[Trace]) -> list[tuple[Record, list[float]]]:
    """Return a record for each kind of command, with times. A few RSA keys say little of a chip."""
    groups: dict[bytes, tuple[Record, list[float]]] = {}
    for trace in all_traces:
        if not trace.is_recorded:
            raise InputError(
                f"{trace.path}: its times are a profile's own; give what `record` wrote"
            )
        if trace.header["chip"] != all_traces[0].header["chip"]:
            raise InputError(f"{all_traces[0].path} and {trace.path} are of different chips")
        for one in trace:
            is_random = any(op.startswith(("rsa_keygen", "rsa_derive")) for op in one.ops)
            if not (one.rc or one.assumed_work or is_random):
                key = msgspec.json.encode([one.command, one.variant, one.ops, one.swaps])
                times_ms = groups.setdefault(key, (one, []))[1]
                times_ms += [one.charged_ms] * (len(times_ms) < _MAX_SAMPLES)
    return list(groups.values())

"""Reads the status file that a running plugin rewrites after each command."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from swtpm_timing._support import formats
from swtpm_timing.errors import blamed

_FORMAT = 1


@dataclass(frozen=True)
class Counters:
    """What a running plugin reports about itself.

    `lost` counts the lines that its trace lacks, and `faulted` the commands that had a fault.
    The settings are those of its latest command: it looks for new ones only when one arrives.
    """

    pid: int
    profile: str
    digest: str
    commands: int
    charged_ms: float
    late: int
    lost: int
    faulted: int
    options: dict[str, Any]
    faults: list[str]
    bus_ms: float
    # The plugin of a VM that started before an upgrade may report none of these.
    trace_ended: str | None = None  # "limit" or "error"
    runner_pid: int = 0  # of the process that runs the extensions, if there are any
    persona: str | None = None  # its digest
    revision: int = 0  # of the compiled settings that it can read


def read(path: Path) -> Counters | None:
    """Return None if no plugin has written the file."""
    try:
        with blamed(path):
            values = formats.decode_json(path.read_bytes(), dict[str, Any], _FORMAT)
        return Counters(
            **{one.name: values[one.name] for one in fields(Counters) if one.name in values}
        )
    except (FileNotFoundError, ValueError, TypeError):
        return None

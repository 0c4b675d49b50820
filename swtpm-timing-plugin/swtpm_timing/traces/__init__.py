"""What the plugin recorded. docs/formats.md describes the file."""

from swtpm_timing.traces.export import copy
from swtpm_timing.traces.reader import Record, Trace, TruncatedTraceWarning, read, read_all, recent
from swtpm_timing.traces.repricing import reprice
from swtpm_timing.traces.summary import CommandSummary, Summary, add_up, summarize

__all__ = [
    "CommandSummary",
    "Record",
    "Summary",
    "Trace",
    "TruncatedTraceWarning",
    "add_up",
    "copy",
    "read",
    "read_all",
    "recent",
    "reprice",
    "summarize",
]

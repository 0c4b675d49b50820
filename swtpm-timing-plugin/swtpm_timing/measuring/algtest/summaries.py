"""Reads the two summaries: performance.yaml, and the CSV that the tool wrote in 2019.

Both are a header, and under each command's name one group of labelled values for each test.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from swtpm_timing._support.formats import read_text
from swtpm_timing._support.messages import printable
from swtpm_timing.errors import InputError
from swtpm_timing.measuring.algtest import results
from swtpm_timing.measuring.algtest.results import MAX_MS, BenchmarkRun, Timing
from swtpm_timing.tpm.capabilities import Chip, model_of

_STATS, _INFO = "operation stats (ms/op)", "operation info"
_TIMES = ("min op", "avg op", "max op")
_RESULTS = (*_TIMES, "total iterations", "successful", "failed", "error")
_SIZE = "data length (bytes)"
_WORDS = (
    *("key parameters", "scheme", "hash algorithm"),
    *("algorithm", "key length", "mode", "encrypt/decrypt?"),
)
_HEADER = ("manufacturer", "vendor string", "firmware version")
_COMMAND = re.compile(r"TPM2_(\w+)", re.IGNORECASE)
_MAX_DEPTH = 8
_CUT = "the file is cut off or damaged; copy it again"


@dataclass
class _Group:
    """The values of one test or, without a command, of the header."""

    place: str
    command: str = ""
    values: dict[str, str] = field(default_factory=dict)

    def add(self, label: str, value: str, place: str) -> None:
        if label in self.values:
            raise InputError(f"{place}: {label:.40} is given twice; import one run at a time")
        self.values[label] = value.strip()


def read(path: Path) -> BenchmarkRun:
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path}: the file is empty")
    if not re.search("operation +stats", text, re.IGNORECASE):
        raise InputError(
            f"{path}: no timings of tpm2-algtest are in this file; give its performance.yaml,"
            " the CSV in its performance folder, or its detail folder"
        )
    delimiter = results.delimiter_after(r"\(ms/op\):?", text)
    header = _Group(str(path))
    groups = _csv(path, text, delimiter, header) if delimiter else _yaml(path, text, header)
    run = BenchmarkRun()
    for group in groups:
        _add(run, group)
    texts = (header.values.get(label, "") for label in _HEADER)
    manufacturer, model, firmware = (printable(text).strip() for text in texts)
    run.chip = Chip("2.0", manufacturer, model_of(model), firmware)
    return run


def _label(text: str) -> str:
    return " ".join(text.lower().split()).rstrip(" :")


def _csv(path: Path, text: str, delimiter: str, header: _Group) -> Iterator[_Group]:
    command, heading, group = "", "", None
    for place, row in results.rows(path, text, delimiter):
        row = [cell for cell in row if cell]  # noqa: PLW2901
        label = _label(row[0])
        if named := _COMMAND.fullmatch(row[0]):
            if group or heading:
                raise InputError(f"{place}: the test above has no results; {_CUT}")
            command, heading = named[1], place
        elif label in (*_HEADER, "tested and provided by"):
            header.add(label, " ".join(row[1:]), place)
        elif command:
            heading = ""
            group = group or _Group(place, command)
            pairs = row[1:] if label in (_STATS, _INFO) else row
            if len(pairs) % 2 or not all(cell.endswith(":") for cell in pairs[::2]):
                raise InputError(f"{place}: expected labels, each with its value; {_CUT}")
            for name, value in zip(pairs[::2], pairs[1::2], strict=True):
                group.add(_label(name), value, place)
            if label == _INFO:
                yield group
                group = None
        elif label == _STATS:
            raise InputError(f"{place}: no command is named above these times; {_CUT}")
    if group or heading:
        raise InputError(f"{group.place if group else heading}: this test has no results; {_CUT}")


def _yaml(path: Path, text: str, header: _Group) -> Iterator[_Group]:
    """Work on the nodes, which know their lines and keep 0x0003 and 7.85 as they are spelt."""

    def place(node: yaml.Node) -> str:
        return f"{path}: line {node.start_mark.line + 1}"

    def entries(node: yaml.Node | None) -> Iterable[tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode) or not all(
            isinstance(key, yaml.ScalarNode) for key, _ in node.value
        ):
            raise InputError(f"{place(node) if node else path}: expected labelled values; {_CUT}")
        return list(node.value)

    def add(group: _Group, key: yaml.Node, value: yaml.Node) -> None:
        if not isinstance(value, yaml.ScalarNode):
            raise InputError(f"{place(key)}: {key.value:.40}: expected one value")
        group.add(_label(key.value), value.value, place(key))

    for key, value in entries(_composed(path, text)):
        if named := _COMMAND.fullmatch(key.value):
            if not isinstance(value, yaml.SequenceNode):
                raise InputError(f"{place(key)}: this command has no results; {_CUT}")
            for test in value.value:
                group = _Group(place(test), named[1])
                for label, inner in entries(test):
                    nested = _label(label.value) in (_STATS, _INFO)
                    for pair in entries(inner) if nested else [(label, inner)]:
                        add(group, *pair)
                yield group
        elif _label(key.value) in _HEADER:
            add(header, key, value)


def _composed(path: Path, text: str) -> yaml.Node | None:
    try:
        _require_plain(path, text)
        node: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "give the file as the tool wrote it, whole and unedited"
        raise InputError(f"{path}: line {line}: not YAML ({error.problem}); {fix}") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: not YAML as tpm2-algtest writes it") from None
    return node


def _require_plain(path: Path, text: str) -> None:
    """Deep nesting and aliases would let a small file take minutes, and the tool writes neither."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            raise InputError(
                f"{path}: has an alias, or more than {_MAX_DEPTH} levels; the tool writes neither"
            )


def _add(run: BenchmarkRun, group: _Group) -> None:
    if missing := [label for label in _RESULTS if not group.values.get(label)]:
        raise InputError(f"{group.place}: this test lacks `{missing[0]}`; {_CUT}")
    words = " ".join(group.values.get(label, "") for label in _WORDS).split()
    size = _count(group, _SIZE) if _SIZE in group.values else None
    result = _result(group)
    if test := results.identified(group.command, words, size):
        run.add(test, result, group.place)
    elif group.command.upper() == "ECDH":
        pass  # Version 2.4 lists the times of ECDH_ZGen and ECDH_KeyGen a second time, as these.
    else:
        run.unknown.append(" ".join([f"TPM2_{group.command}", *words]))


def _result(group: _Group) -> Timing:
    count = _count(group, "successful")
    if count + _count(group, "failed") != _count(group, "total iterations"):
        raise InputError(f"{group.place}: successful and failed do not add up to the total")
    least, mean, most = (_milliseconds(group, label) for label in _TIMES)
    if count and not (least <= mean <= most <= MAX_MS and mean > 0):
        raise InputError(
            f"{group.place}: min {least:g}, avg {mean:g} and max {most:g} ms cannot be the times"
            " of a test that succeeded"
        )
    return Timing(mean, count)


def _milliseconds(group: _Group, label: str) -> float:
    text, place = group.values[label], f"{group.place}: {label}"
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise InputError(f"{place}: {text} may be thousands; write it with two decimals")
    return results.decimal(text, place)


def _count(group: _Group, label: str) -> int:
    text, place = group.values[label], f"{group.place}: {label}"
    grouped = re.fullmatch(r"\d{1,3}([.,\s]\d{3})+", text)
    count = results.decimal(re.sub(r"\D", "", text) if grouped else text, place)
    if not count.is_integer():
        raise InputError(f"{place}: must be a whole number, not {text}")
    return int(count)

"""Checks that a command still prints the JSON fields that docs/formats.md lists."""

from pathlib import Path

RELEASED = Path(__file__).with_name("released.txt")
# Objects whose keys are data.
MAPS = {"ops", "parameters", "metrics", "versions"}


def assert_fields(command, document):
    today = {f"printed {command} {path}" for path in paths_in(document)}
    lines = RELEASED.read_text().splitlines()
    released = {line for line in lines if line.rpartition(" ")[0] == f"printed {command}"}
    assert not released - today, "\n".join(["no longer printed:", *sorted(released - today)])


def paths_in(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from paths_in(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if path.rpartition('.')[2] in MAPS else key}"
            yield inner
            yield from paths_in(item, inner)

"""Progress messages, and safe display of text that other programs wrote."""

from collections.abc import Callable

Progress = Callable[[str], None]
"""Is told of each step that takes long."""


def quiet(_message: str) -> None:
    """The `Progress` that shows nothing."""


def printable(text: str) -> str:
    """Return a guest's or a file's text without what a terminal would act on."""
    return "".join(filter(str.isprintable, text))


def tail(text: str, lines: int = 30) -> str:
    """Return the end of a program's output, indented, without what a terminal would act on."""
    return "\n".join(
        "    " + printable(line.expandtabs())[:1000] for line in text.strip().splitlines()[-lines:]
    )

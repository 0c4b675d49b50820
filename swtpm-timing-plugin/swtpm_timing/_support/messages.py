"""Text for people: progress, times, lists, and safe display of what other programs wrote."""

import textwrap
from collections.abc import Callable, Sequence
from itertools import accumulate

WIDTH = 80  # of terminal output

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


def duration(ms: float) -> str:
    if abs(ms) >= 1000:
        return f"{ms / 1000:,.1f} s"
    return f"{ms:.0f} ms" if abs(ms) >= 10 else f"{ms:.1f} ms"


def listing(names: Sequence[str], most: int = 4) -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def paragraph(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], alignments: Sequence[str]) -> str:
    """Lay out text for a terminal. Cells are wrapped between words until the table fits.

    If that is not enough, the last columns get a table of their own, beside the first again.
    """
    import tabulate  # slow to import

    tabulate.MIN_PADDING = 0
    columns = list(zip(headers, *rows, strict=True))
    widths = [max(len(line) for cell in one for line in cell.split("\n")) for one in columns]
    least = [max(len(word) for cell in one for word in ["", *cell.split()]) for one in columns]
    for at, one in enumerate(columns):
        if alignments[at] == "right":  # Only the header of a column of figures is wrapped.
            least[at] = max([least[at], *(len(cell) for cell in one[1:])])
    fitting = sum(end - 2 <= WIDTH for end in accumulate(width + 2 for width in least))
    if 1 < fitting < len(columns):
        labels = 1 + (fitting > 2 and alignments[1] == "left")
        parts = range(fitting), [*range(labels), *range(fitting, len(columns))]
        return "\n\n".join(
            table(own[0], own[2:], own[1])
            for part in parts
            for own in [[[row[at] for at in part] for row in (headers, alignments, *rows)]]
        )
    while sum(widths) + 2 * len(widths) - 2 > WIDTH and widths != least:
        widths[max(range(len(widths)), key=lambda at: widths[at] - least[at])] -= 1

    def wrapped(cell: str, width: int) -> str:
        wrapper = textwrap.TextWrapper(width or 1, break_long_words=False, break_on_hyphens=False)
        return "\n".join(map(wrapper.fill, cell.split("\n")))

    head, *body = (list(map(wrapped, row, widths)) for row in (headers, *rows))
    height = max(cell.count("\n") for cell in head)
    head = ["\n" * (height - cell.count("\n")) + cell for cell in head]
    text = tabulate.tabulate(
        body, head, colalign=alignments if body else None, disable_numparse=True
    )
    return "\n".join(line.rstrip() for line in text.split("\n"))

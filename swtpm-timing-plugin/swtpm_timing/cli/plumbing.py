"""`man`, `completion` and `data-dir`. The manual page is made from the commands themselves."""

import inspect
from collections.abc import Iterator, Sequence
from importlib import metadata

import click

from swtpm_timing._support import paths
from swtpm_timing.cli import completion
from swtpm_timing.guests import accelerator, cache, mirror
from swtpm_timing.profiles.store import ADMINISTRATORS
from swtpm_timing.virt import layout

_CLOSING = {
    "ENVIRONMENT": (
        ("LIBVIRT_DEFAULT_URI", "The libvirt to use, as for virsh."),
        (cache.VARIABLE, "Where guest images are kept, in place of ~/.cache/swtpm-timing."),
        (mirror.VARIABLE, "The Debian mirror for guest images, in place of the host's."),
        (accelerator.VARIABLE, "kvm or tcg, for guests. By default KVM is tried."),
    ),
    "FILES": (
        (str(ADMINISTRATORS), "Profiles of your own."),
        (f"{layout.HOOK}, {layout.WRAPPER}", "The hook and the wrapper, from `libvirt install`."),
        (str(layout.TRACES), "The traces of VMs."),
    ),
    "EXIT STATUS": (
        ("0", "Success."),
        ("1", "Something failed, or a check did not hold."),
        ("2", "What was typed or handed in cannot be used."),
    ),
}
_ESCAPES = str.maketrans({"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", '"': r"\(dq"})


def man_page(program: click.Command, version: str) -> str:
    """Return the page in roff."""
    root = click.Context(program, info_name="swtpm-timing", **program.context_settings)
    summary = program.get_short_help_str(limit=200).rstrip(".")
    lines = [
        f'.TH SWTPM\\-TIMING 1 "" "swtpm-timing {version}" "User Commands"',
        *(".nh", ".ad l"),
        *(".SH NAME", _text(f"swtpm-timing - {summary[0].lower()}{summary[1:]}")),
        *(".SH SYNOPSIS", *_synopsis(root)),
        *(".SH DESCRIPTION", *_paragraphs(program)),
        *(".SH OPTIONS", *_options(root, program.get_params(root))),
        ".SH COMMANDS",
    ]
    for ctx in _descendants(root):
        lines += [f'.SS "{_text(ctx.command_path.partition(" ")[2])}"', *_synopsis(ctx), ".PP"]
        lines += [*_paragraphs(ctx.command), *_options(ctx, ctx.command.params)]
    for title, entries in _CLOSING.items():
        lines += [f'.SH "{title}"', *_definitions(entries)]
    lines += ['.SH "SEE ALSO"', ".BR swtpm (8),", ".BR virsh (1)"]
    return "\n".join([*lines, ""])


def _descendants(parent: click.Context) -> Iterator[click.Context]:
    if isinstance(group := parent.command, click.Group):
        for name in group.list_commands(parent):
            command = group.get_command(parent, name)
            if command and not command.hidden:
                yield (ctx := click.Context(command, parent, name))
                yield from _descendants(ctx)


def _synopsis(ctx: click.Context) -> list[str]:
    return [f".B {_text(ctx.command_path)}", _text(" ".join(ctx.command.collect_usage_pieces(ctx)))]


def _paragraphs(command: click.Command) -> list[str]:
    text = inspect.cleandoc(command.help or "").partition("\f")[0]
    lines = []
    for paragraph in text.split("\n\n"):
        is_verbatim = paragraph.startswith("\b\n")  # click's mark
        body = [_text(line) for line in paragraph.removeprefix("\b\n").splitlines()]
        lines += [".PP", ".nf", *body, ".fi"] if is_verbatim else [".PP", *body]
    return lines[1:]


def _options(ctx: click.Context, params: Sequence[click.Parameter]) -> list[str]:
    records = (param.get_help_record(ctx) for param in params)
    return _definitions([record for record in records if record and record[1]])


def _definitions(entries: Sequence[tuple[str, str]]) -> list[str]:
    return [line for term, text in entries for line in (".TP", f".B {_text(term)}", _text(text))]


def _text(text: str) -> str:
    escaped = text.translate(_ESCAPES)
    escaped = "".join(c if c.isascii() else f"\\[u{ord(c):04X}]" for c in escaped)
    return rf"\&{escaped}" if not escaped or escaped.startswith(".") else escaped


@click.command("man")
@click.pass_context
def man_command(ctx: click.Context) -> None:
    """Print the manual page, in roff.

    To read it: swtpm-timing man | man -l -
    """
    click.echo(man_page(ctx.find_root().command, metadata.version("swtpm-timing")), nl=False)


@click.command("completion")
@click.argument("shell", type=click.Choice(completion.SHELLS))
@click.pass_context
def completion_command(ctx: click.Context, shell: str) -> None:
    """Print the completion script for a shell.

    To use it in bash: source <(swtpm-timing completion bash)
    """
    click.echo(completion.script(ctx.find_root().command, shell), nl=False)


@click.command("data-dir")
def data_dir_command() -> None:
    """Print the folder of the shipped roles, scenarios and profiles."""
    click.echo(paths.DATA)

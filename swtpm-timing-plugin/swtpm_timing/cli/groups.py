"""Commands as modules, so that a new one edits nothing and an unused one is never imported."""

import ast
import importlib
import importlib.util
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem


class PackageGroup(click.Group):
    """A group whose subcommands are a package's modules, each with a `command` of its own."""

    def __init__(self, *args: Any, package: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.package = package

    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(importlib.import_module(self.package).__path__)
        return sorted(module.name.replace("_", "-") for module in modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self._load(cmd_name) if cmd_name in self.list_commands(ctx) else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        click.Group(commands=dict(self._outlines(ctx))).format_commands(ctx, formatter)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        commands = [
            CompletionItem(name, help=outline.get_short_help_str())
            for name, outline in self._outlines(ctx, incomplete)
            if not outline.hidden
        ]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def _module(self, name: str) -> str:
        return f"{self.package}.{name.replace('-', '_')}"

    def _load(self, name: str) -> click.Command:
        command: click.Command = importlib.import_module(self._module(name)).command
        return command

    def _outlines(self, ctx: click.Context, start: str = "") -> Iterator[tuple[str, click.Command]]:
        """Yield enough of each command to list it, without importing its libraries."""
        for name in self.list_commands(ctx):
            if name.startswith(start):
                yield name, _outline(self._module(name)) or self._load(name)


def _outline(module: str) -> click.Command | None:
    """Read a command's docstring from its source, unless the command is not a function."""
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    for node in ast.parse(Path(spec.origin).read_bytes()).body:
        if isinstance(node, ast.FunctionDef) and node.name == "command":
            hidden = "hidden=True" in ast.unparse(node.decorator_list[0])
            return click.Command(module, help=ast.get_docstring(node), hidden=hidden)
    return None

"""Shell completion: the scripts, and the names that parameters offer as `shell_complete`.

Each press of Tab starts the program, so each function imports only what it needs.
"""

import contextlib
import os

import click
from click.shell_completion import CompletionItem, get_completion_class

SHELLS = ("bash", "zsh", "fish")

# Before 8.1.4, click's script does nothing at the Tab that makes zsh load it.
_ZSH_FIRST_USE = '[[ $zsh_eval_context[-1] != loadautofunc ]] || _swtpm_timing_completion "$@"\n'


def script(program: click.Command, shell: str) -> str:
    kind = get_completion_class(shell)
    assert kind
    text = kind(program, {}, "swtpm-timing", "_SWTPM_TIMING_COMPLETE").source()
    return text + _ZSH_FIRST_USE if shell == "zsh" and "loadautofunc" not in text else text


def profiles(_ctx: click.Context, param: click.Parameter, start: str) -> list[CompletionItem]:
    from swtpm_timing import profiles

    return _matching(profiles.names(), start, or_files="FILE" in (param.metavar or ""))


def extensions(_ctx: click.Context, param: click.Parameter, start: str) -> list[CompletionItem]:
    from swtpm_timing.launch import extension_files

    return _matching(extension_files.names(), start, or_files="FILE" in (param.metavar or ""))


def scenarios(_ctx: click.Context, _param: click.Parameter, start: str) -> list[CompletionItem]:
    from swtpm_timing.scenarios import definition

    return _matching([one.name for one in definition.shipped()], start, or_files=True)


def vms(ctx: click.Context, _param: click.Parameter, start: str) -> list[CompletionItem]:
    """Offer the VMs of a local libvirtd. Another host's might ask for a password."""
    from swtpm_timing.errors import Error
    from swtpm_timing.virt import connection

    uri = ctx.params.get("uri")
    if ":///" in (uri or os.environ.get("LIBVIRT_DEFAULT_URI", ":///")):
        with contextlib.suppress(Error), connection.connect(uri) as daemon:
            return _matching(sorted(vm.name() for vm in daemon.listAllDomains()), start)
    return []


def _matching(names: list[str], start: str, *, or_files: bool = False) -> list[CompletionItem]:
    items = [CompletionItem(name) for name in names if name.startswith(start)]
    return [CompletionItem(start, type="file")] if or_files and not items else items

import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from swtpm_timing._support import paths, system
from swtpm_timing.cli.output import print_table, progress
from swtpm_timing.errors import Error
from swtpm_timing.guests import cache, images
from tools.chroots import tree
from tools.chroots.stacks import workload
from tools.chroots.stacks.comparison import Comparison
from tools.chroots.stacks.stack import Stack
from tools.chroots.tree import keep_option

_TESTS = (
    "tests/preload",
    "tests/launch",
    "tests/machine",
    "tests/extension",
    "tests/papers/designs",
    "tests/virt",
    "tests/sid",
)
# The linters, the fuzzer and the browser say the same on any system, and are large. sid has
# no package of IBM's TSS.
_LEFT_OUT = ("chromium", "clang", "libclang", "shellcheck", "tss2")
# The last two rest on Debian 12's OpenSSL and its provider for the TPM.
_NOT_RUN = "not (fuzzer or ibms_tss or tls_example or guests_kernel_sends)"
_ENVIRONMENT = Path("/var/cache/venv")
_CACHE = Path("/var/cache/swtpm-timing")
_VERSIONS = (
    "dpkg-query -W -f '${Package} ${Version}\\n'"
    " swtpm libtpms0 libssl-dev libvirt-daemon qemu-system-x86 python3 gcc"
)


@click.command("sid", context_settings={"ignore_unknown_options": True})
@click.argument("pytest_arguments", nargs=-1, metavar="[PYTEST_ARGUMENT]...")
@click.option("--only", type=click.Choice(["charges", "tests"]), help="Run one of the two halves.")
@keep_option
def command(pytest_arguments: tuple[str, ...], only: str | None, keep: Path | None) -> None:
    """Check that Debian sid's stack is charged as the host's is, and run tests on it."""
    with tree.clean("sid", keep) as chroot:
        _set_up(chroot)
        progress("Versions in the chroot")
        chroot.run(_VERSIONS)
        if only != "tests":
            _compare_charges(chroot)
        if only != "charges":
            _test(chroot, pytest_arguments or _TESTS)


def _set_up(chroot: tree.Chroot) -> None:
    wanted = (one.name for one in system.packages() if one.purpose in ("host", "test"))
    packages = shlex.join(name for name in wanted if not name.startswith(_LEFT_OUT))
    # Outside the copy of the source, so that a kept chroot keeps it.
    chroot.run(f"install -d -o {tree.USER} {_ENVIRONMENT}", user="root")
    chroot.shared[chroot.path(_ENVIRONMENT)] = tree.CHECKOUT / ".venv"
    chroot.run(f"""
        sudo apt-get install -qq --no-install-recommends {packages} >/dev/null
        cd {tree.CHECKOUT}
        ./run setup
        .venv/bin/pip install --quiet --no-compile -r requirements-dev.txt
    """)


def _test(chroot: tree.Chroot, arguments: tuple[str, ...]) -> None:
    images.build(progress=progress)
    chroot.shared[cache.folder()] = _CACHE
    chroot.run(f"chmod o+x {tree.CHECKOUT.parent}")  # Some tests run the command as nobody.
    pytest = shlex.join(["pytest", "-n", "2", "--dist=loadfile", "-k", _NOT_RUN, *arguments])
    script = f"cd {tree.CHECKOUT}; PATH=$PWD/.venv/bin:$PATH {pytest}"
    chroot.run(script, user="root", env={cache.VARIABLE: str(_CACHE)})


def _compare_charges(chroot: tree.Chroot) -> None:
    (built_there,) = chroot.path(_ENVIRONMENT).glob(f"lib/**/{paths.PRELOAD_LIBRARY.name}")
    host = Stack("the host", paths.PRELOAD_LIBRARY)
    stacks = (
        Stack("the host's plugin", paths.PRELOAD_LIBRARY, chroot),
        Stack("sid's plugin", built_there, chroot),
        Stack("swtpm's default-v1", built_there, chroot, ("--profile", "name=default-v1")),
    )
    found = {stack.name: Comparison() for stack in stacks}
    for number, part in enumerate(workload.PARTS, 1):
        progress(f"Comparing charges with the host's, part {number} of {len(workload.PARTS)}")
        with ThreadPoolExecutor() as pool:
            reference, *others = pool.map(part.run, (host, *stacks))
        for stack, other in zip(stacks, others, strict=True):
            found[stack.name].add(part, reference, other)
    print_table(
        ("on sid, with", "messages", "commands", "worst difference, %", "at"),
        (
            (name, kind, one.commands, 100 * one.worst, one.where or None)
            for name, both in found.items()
            for kind, one in (("the same size", both.same), ("another size", both.resized))
            if one.commands
        ),
        decimals=2,
    )
    if failures := [f"{name}: {line}" for name, one in found.items() for line in one.failures]:
        raise Error("\n".join(["sid is charged differently:", *failures]))

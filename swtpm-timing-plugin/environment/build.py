"""Uses the package from the source tree, before it is installed. See meson.build."""

import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(SOURCE / "swtpm-timing-plugin"))

from swtpm_timing._support import paths, system  # noqa: E402

paths.DATA = SOURCE


def check(fetch: str) -> None:
    """Fail if modules are missing. Print the interpreter, then its environment's modules."""
    problems = [system.missing_modules()]
    if fetch == "true" and not find_spec("pip"):
        problems.append("-Dfetch=true needs pip: on Debian, the package python3-pip")
    if fetch != "true" and not find_spec("msgspec"):
        problems.append("the Python module msgspec is missing: install it, or add -Dfetch=true")
    if any(problems):
        sys.exit("\n".join(filter(None, problems)))
    print(Path(sys.executable).resolve())
    print(sysconfig.get_path("purelib") if sys.prefix != sys.base_prefix else "")


def write(output: str, depfile: str, library: str, version: str, what: str, *shell: str) -> None:
    """Write the man page or a shell's script, and the list of the sources that it came from."""
    sys.path.append(str(Path(output).with_name("fetched")))
    paths.PRICE_LIBRARY = Path(library).absolute()
    from swtpm_timing.cli import completion, plumbing, program

    text = (
        plumbing.man_page(program, version) if what == "man" else completion.script(program, *shell)
    )
    Path(output).write_text(text, "utf-8")
    folders = (paths.PACKAGE / "cli").rglob("")  # a new command changes one of these
    modules = (one for name, one in sys.modules.items() if name.startswith("swtpm_timing"))
    sources = [*map(str, folders), *(str(module.__file__) for module in modules)]
    escaped = (source.replace(" ", r"\ ") for source in sources)
    Path(depfile).write_text(f"{output}: {' '.join(escaped)}\n")


if __name__ == "__main__":
    if sys.argv[1] == "check":
        check(*sys.argv[2:])
    else:
        write(*sys.argv[2:])

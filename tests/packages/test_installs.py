"""The wheel and `meson install`, from a copy of the source that is gone before they are used.

`./run chroot debian-12` tries them, pip from git and the .deb on a clean system.
"""

import os
import shutil
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest

from fixtures.virsh import run, succeed
from tools.chroots.tree import SOURCE, copy_source

DATA = {
    **{name: name for name in ("ansible", "profiles", "scenarios", "vm-images")},
    **{name: f"swtpm-timing-plugin/{name}" for name in ("extensions", "libvirt")},
}
BUILT = ("meson.build", "save-watcher.c", "wrapper.c")
MAINTAINERS = ("README.md", "capabilities.jsonl", "chip-facts.toml", "variable-properties.csv")
NOT_INSTALLED = (*BUILT, *(f"measurements/{name}" for name in MAINTAINERS))
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
MESON = Path(sys.executable).with_name("meson")
TOOLS = os.environ | {"PATH": f"{MESON.parent}:{os.environ['PATH']}"}
QUICKLY = ("-Doptimization=0", "-Ddebug=false")


def used_clone(folder):
    """Copy the source, with the bytecode that running the tests leaves in it."""
    clone = folder / "clone"
    copy_source(clone)
    for place in ("scenarios", "scenarios/voip", "swtpm-timing-plugin/swtpm_timing/virt"):
        (clone / place / "__pycache__").mkdir(exist_ok=True)
        (clone / place / "__pycache__/stale.pyc").touch()
    return clone


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    clone = used_clone(folder)
    build = ("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder)
    settings = (f"--config-settings=setup-args={option}" for option in QUICKLY)
    succeed(run(*PIP, *build, *settings, clone, env=TOOLS))
    shutil.rmtree(clone)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def by_pip(wheel):
    """A new environment, which borrows this one's libraries."""
    prefix = wheel.with_name("venv")
    venv.create(prefix, symlinks=True)
    install = ("install", "--no-deps", "--no-index", "--no-compile", wheel)
    succeed(run(*PIP, "--python", prefix / "bin/python", *install))
    (site,) = prefix.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return prefix


@pytest.fixture(scope="module")
def by_meson(tmp_path_factory):
    """Staged in a DESTDIR, then moved to its prefix."""
    folder = tmp_path_factory.mktemp("meson")
    clone, prefix, staged = used_clone(folder), folder / "a prefix", folder / "staged"
    succeed(run(MESON, "setup", "build", "--prefix", prefix, *QUICKLY, cwd=clone, env=TOOLS))
    succeed(
        run(MESON, "install", "-C", clone / "build", "--destdir", staged, env=TOOLS, umask=0o77)
    )
    shutil.rmtree(clone)
    (staged / prefix.relative_to("/")).rename(prefix)
    assert not [path for path in staged.rglob("*") if not path.is_dir()]
    return prefix


@pytest.fixture(scope="module", params=["by_pip", "by_meson"])
def prefix(request):
    return request.getfixturevalue(request.param)


def files(folder):
    """Return each file's name, with whether it is executable."""
    return {
        path.relative_to(folder): bool(path.stat().st_mode & 0o100)
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_all_data_arrives_with_its_executable_bits_and_no_bytecode(prefix):
    (package,) = prefix.rglob("site-packages/swtpm_timing")
    assert not list(package.rglob("stale.pyc"))
    assert any(files(package / "data/scenarios").values())
    for name, source in DATA.items():
        data = {k: v for k, v in files(SOURCE / source).items() if str(k) not in NOT_INSTALLED}
        assert files(package / "data" / name) == data


def test_the_command_runs_its_own_plugin_and_extensions(prefix):
    def command(*arguments):
        program = prefix / "bin/swtpm-timing"
        return succeed(run(program, *arguments, cwd="/", env={"PATH": "/usr/bin:/bin"}))

    assert metadata.version("swtpm-timing") in command("--version")
    assert "sealed-storage" in command("scenario", "list")
    timed = ("run", "--profile", "infineon-1.2", "--extension", "oracle")
    assert "--tpmstate" in command(*timed, "--", "swtpm", "socket", "--help")


def test_the_interpreter_finds_this_copy_and_its_pytest_plugin(prefix):
    (python,) = prefix.rglob("bin/python")
    program = (
        "import importlib.metadata as m, swtpm_timing._support.paths as p;"
        "print(p.PRELOAD_LIBRARY);"
        "print(m.entry_points(group='pytest11')['swtpm_timing'].value)"
    )
    library, plugin = succeed(run(python, "-I", "-c", program, env={})).splitlines()
    assert Path(library).is_relative_to(prefix)
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
    assert [plugin] == list(project["entry-points"]["pytest11"].values())


def test_the_wheel_names_its_platform_and_claims_no_more(wheel):
    assert wheel.stem.endswith(f"-{sysconfig.get_platform().replace('-', '_')}")


def test_meson_installs_the_page_and_the_scripts_that_the_command_prints(by_meson):
    for file, arguments in {
        "man/man1/swtpm-timing.1": ["man"],
        "bash-completion/completions/swtpm-timing.bash": ["completion", "bash"],
        "fish/vendor_completions.d/swtpm-timing.fish": ["completion", "fish"],
        "zsh/site-functions/_swtpm-timing": ["completion", "zsh"],
    }.items():
        printed = succeed(run(by_meson / "bin/swtpm-timing", *arguments))
        assert (by_meson / "share" / file).read_text() == printed


def test_all_that_meson_installs_is_readable_whatever_the_umask(by_meson):
    assert not [path for path in by_meson.rglob("*") if not path.stat().st_mode & 0o004]


def test_meson_names_the_modules_that_are_missing(tmp_path):
    venv.create(tmp_path, symlinks=True)
    script = SOURCE / "swtpm-timing-plugin/environment/build.py"
    done = run(tmp_path / "bin/python", "-I", "-B", script, "check", "false")
    assert done.returncode == 1
    assert all(word in done.stderr for word in ("click", "scipy", "msgspec", "-Dfetch=true"))

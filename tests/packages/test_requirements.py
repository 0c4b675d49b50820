"""What is missing is named, and the lists of what is needed agree."""

import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from fixtures.virsh import run, succeed
from swtpm_timing._support import system

SOURCE = Path(__file__).parents[2]
HEAVY = ("ansible", "ansible_runner", "matplotlib", "numpy", "scipy")


def without(*arguments, modules=(), programs=(), debian=False):
    """Run the command on a host that lacks some modules and programs."""
    program = f"""
import os, shutil, sys
os.environ["SWTPM_TIMING_CACHE"] = os.devnull  # a cached `run` would not ask shutil
sys.modules |= dict.fromkeys({modules})
sys.path += ["/usr/lib/python3/dist-packages"] * {debian}
which = shutil.which
shutil.which = lambda name, **more: None if name in {programs} else which(name, **more)
from swtpm_timing.__main__ import main
main()
"""
    return run(sys.executable, "-c", program, *arguments, timeout=300)


def refusal(done):
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("swtpm-timing: ")
    return done.stderr.splitlines()


def test_the_demo_first_names_all_that_it_lacks_in_one_line():
    lacking = {"programs": ("swtpm", "mmdebstrap", "virsh"), "modules": HEAVY}
    _, line = refusal(without("demo", **lacking, debian=True))
    packages = "ansible-core libvirt-clients mmdebstrap python3-ansible-runner swtpm"
    assert line.strip() == f"sudo apt install {packages}"


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--profile", "instant", "--", "swtpm", "socket"],
        ["scenario", "run", "sealed-storage"],
        ["image", "build"],
    ],
)
def test_other_commands_do_too(arguments):
    assert refusal(without(*arguments, programs=("swtpm",)))[-1].strip() == "sudo apt install swtpm"


@pytest.mark.parametrize("module", ["click", "libvirt", "msgspec"])
def test_a_missing_module_is_named_without_a_traceback(module):
    (line,) = refusal(without("top", modules=(module,)))
    assert module in line
    assert sys.prefix in line


def test_a_missing_module_of_debians_is_named_as_its_package():
    lines = refusal(without("reproduce", "chips", modules=("numpy",), debian=True))
    assert lines[-1].strip() == "sudo apt install python3-numpy"


def test_timed_vms_need_no_heavy_library():
    assert "calibrate" in succeed(without("--help", modules=HEAVY))
    names = ("host", "run", "vms")
    program = f"import sys; from swtpm_timing.cli import {', '.join(names)}"
    loaded = succeed(run(sys.executable, "-c", f"{program}; print(*sys.modules)")).split()
    assert not set(loaded) & set(HEAVY)


def listed(*purposes):
    return {package.name for package in system.packages() if package.purpose in purposes}


def test_each_dependency_has_a_debian_package_or_is_fetched():
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
    wanted = {re.match(r"[\w-]+", one)[0] for one in project["dependencies"]}
    owners = metadata.packages_distributions()
    modules = [package.module for package in system.packages() if package.module]
    from_debian = {owners[module][0].lower().replace("_", "-") for module in modules}
    fetched = (SOURCE / "swtpm-timing-plugin/environment/fetched.txt").read_text()
    assert wanted == from_debian | set(re.findall(r"^([\w-]+)==", fetched, re.MULTILINE))


def test_the_debian_build_has_every_module_and_our_version():
    control = (SOURCE / "debian/control").read_text()
    modules = {package.name for package in system.packages() if package.module}
    assert modules <= set(re.findall(r"^ ([\w-]+),$", control, re.MULTILINE))
    heading = f"swtpm-timing ({metadata.version('swtpm-timing')})"
    assert (SOURCE / "debian/changelog").read_text().startswith(heading)


def test_the_role_installs_what_a_host_needs():
    defaults = SOURCE / "ansible/roles/swtpm_timing_host/defaults/main.yml"
    modules = {package.name for package in system.packages() if package.module}
    installed = yaml.safe_load(defaults.read_text())["swtpm_timing_host_packages"]
    assert listed("build", *system.HOST) - modules <= set(installed)

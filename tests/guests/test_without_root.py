"""Guests for an ordinary user, from an exported file; and QEMU is never root."""

import json
import os
import pwd
import re
import subprocess
from pathlib import Path

import pytest

from fixtures.cli import cli, swtpm_timing
from swtpm_timing.errors import Error
from swtpm_timing.guests import cache, images, machines, mirror, steps
from swtpm_timing.scenarios import definition, runner

pytestmark = pytest.mark.vm

NOBODY = pwd.getpwnam("nobody")
STUDY = """format = 1
profiles = ["infineon-slb9670"]
mode = "account"
repeats = 1
[scenarios.sealed-storage]
"""


def test_qemu_has_neither_uid_0_nor_a_capability(lab):
    state = runner.prepare(lab, definition.find("sealed-storage"), "2.0", print)["guest"]
    with machines.restored(lab, state):
        statuses = [path.read_text() for path in (lab.root / "proc").glob("[0-9]*/status")]
    (qemu,) = [one for one in statuses if one.startswith("Name:\tqemu-system")]
    assert "0" not in re.search("Uid:(.*)", qemu)[1].split()
    assert re.findall(r"Cap(?:Prm|Eff):\t(\w+)", qemu) == ["0" * 16] * 2


def test_qemu_img_can_read_roots_image_and_write_only_its_output(tmp_path):
    image, copy, other = (tmp_path / name for name in ("image", "copy", "other"))
    for path in (image, other):
        path.touch(0o600)
        path.write_bytes(path.name.encode().ljust(512))
    convert = ("convert", "-f", "raw", "-O", "raw", image)
    steps.qemu_img(*convert, copy, writes=copy)
    assert (copy.read_bytes(), copy.owner()) == (image.read_bytes(), "root")
    with pytest.raises(Error, match="Permission denied"):
        steps.qemu_img(*convert, other)


def test_nobody_gets_roots_charges_from_an_exported_guest(open_folder, monkeypatch):
    monkeypatch.chdir(open_folder)
    monkeypatch.setenv("SUDO_UID", str(NOBODY.pw_uid))
    Path("study.toml").write_text(STUDY)
    cli("study", "run", "study.toml", "-o", "roots")
    assert {path.stat().st_uid for path in Path("roots").rglob("*")} == {NOBODY.pw_uid}
    assert Path("roots/study.toml").read_text() == STUDY
    assert "\ntpm2-tools " in next(Path("roots/cells").glob("*/guest.packages.txt")).read_text()
    cli("image", "export", "guests.tar.zst", "sealed-storage")

    def as_nobody(*arguments):
        variables = {"PATH": os.defpath, cache.VARIABLE: "cache", mirror.VARIABLE: "file:///none"}
        ids = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []}
        line = swtpm_timing(*arguments)
        return subprocess.run(line, env=variables, stdout=subprocess.PIPE, check=True, **ids).stdout

    as_nobody("image", "import", "guests.tar.zst")
    as_nobody("study", "run", "study.toml", "-o", "own")
    compared = json.loads(as_nobody("study", "compare", "roots", "own", "--json"))
    (total,) = compared["changes"]
    assert total["old_charged_ms"] == total["new_charged_ms"] > 0


def test_two_builds_from_the_same_packages_have_one_identity(tmp_path, monkeypatch):
    layer = definition.find("sealed-storage").layer()
    first, base = images.build(layer, print), images.build()
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    (cache.entries() / base.folder.name).symlink_to(base.folder)
    second = images.build(layer, print)
    assert (second.digest, second.build != first.build) == (first.digest, True)


def test_a_file_with_a_link_or_of_another_kind_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    (tmp_path / "swtpm-timing-guests-1").touch()
    (tmp_path / f"image-{'0' * 16}").symlink_to("/etc")
    names = ["swtpm-timing-guests-1", f"image-{'0' * 16}"]
    subprocess.run(["tar", "--zstd", "-cf", "linked", *names], cwd=tmp_path, check=True)
    (tmp_path / "text").write_text("no archive")
    for name in ("linked", "text"):
        assert "image export" in cli("image", "import", tmp_path / name, status=2).stderr
    assert list(cache.entries().iterdir()) == []

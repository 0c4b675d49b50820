from pathlib import Path

import pytest

from swtpm_timing.errors import Error
from swtpm_timing.guests import mirror

THIRD_PARTY = "Vendor|Debian|https://vendor.example/apt/\n$(ORIGIN)|$(LABEL)|file:/srv/debs/\n"


def test_only_debians_own_archives_are_used():
    targets = (
        f"{THIRD_PARTY}"
        "Debian Backports|Debian Backports|http://backports.example/debian/\n"
        "Debian|Debian|http://first.example/debian/\n"
        "Debian|Debian|http://second.example/debian/\n"
        "Debian|Debian-Security|http://first.example/security/\n"
    )
    assert mirror.sources_from(targets) == [
        "deb http://first.example/debian/ bookworm main",
        "deb http://first.example/security/ bookworm-security main",
    ]


def test_ubuntu_leaves_the_mirror_to_mmdebstrap_and_the_tree_keeps_that(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "_ask", lambda *_: "Ubuntu|Ubuntu|http://ubuntu.example/\n")
    monkeypatch.delenv(mirror.VARIABLE, raising=False)
    assert mirror.sources() == []
    (tmp_path / "etc/apt/apt.conf.d").mkdir(parents=True)
    (sources := tmp_path / "etc/apt/sources.list").write_text("deb http://default.example\n")
    with mirror.reachable_from(tmp_path):
        assert sources.read_text() == "deb http://default.example\n"
    assert sources.read_text() == "deb http://default.example\n"


def test_a_host_without_any_mirror_is_told_how_to_name_one(monkeypatch):
    with pytest.raises(Error, match=mirror.VARIABLE):
        mirror.sources_from("")
    monkeypatch.setenv(mirror.VARIABLE, "http://own.example/debian")
    assert mirror.sources() == ["deb http://own.example/debian bookworm main"]


@pytest.mark.parametrize(
    "link",
    ["etc/resolv.conf", "etc/hosts", "etc/apt/sources.list", "etc/apt/apt.conf.d", "var/cache/apt"],
)
@pytest.mark.parametrize("is_relative", [False, True])
def test_a_link_in_an_image_never_leads_to_the_host(tmp_path, monkeypatch, link, is_relative):
    monkeypatch.setenv(mirror.VARIABLE, "http://own.example/debian")
    root, host = tmp_path / "root", tmp_path / "host"
    twin = root / ("host" if is_relative else host.relative_to("/"))
    for folder in (host, twin, root / "etc/apt/apt.conf.d", root / "var/cache/apt"):
        folder.mkdir(parents=True)
    for file in (host / "file", root / "etc/hosts", root / "etc/resolv.conf"):
        file.write_text("precious")
    target = Path("../" * (link.count("/") + 1), "host") if is_relative else host
    if (root / link).is_dir():
        (root / link).rmdir()
    else:
        (root / link).unlink(missing_ok=True)
        target /= "file"
    (root / link).symlink_to(target)

    def host_files():
        return {path.name: path.read_text() for path in host.iterdir()}

    with mirror.reachable_from(root):
        assert host_files() == {"file": "precious"}
    assert host_files() == {"file": "precious"}
    assert (root / link).readlink() == target


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "etc").symlink_to("/etc")
    with pytest.raises(Error, match="loop of symbolic links"):
        mirror.inside(tmp_path, "etc/hosts")

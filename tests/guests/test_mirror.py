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


def test_a_host_without_a_debian_mirror_is_told_how_to_name_one(monkeypatch):
    with pytest.raises(Error, match=mirror.VARIABLE):
        mirror.sources_from(THIRD_PARTY)
    monkeypatch.setenv(mirror.VARIABLE, "http://own.example/debian")
    assert mirror.sources() == ["deb http://own.example/debian bookworm main"]

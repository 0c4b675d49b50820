"""No cache serves a stale profile, or one that another user could write."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

from fixtures.cli import cli, swtpm_timing
from swtpm_timing import traces
from swtpm_timing._support import file_cache
from swtpm_timing.plugin import profile_cache
from swtpm_timing.profiles import store, toml_format


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    monkeypatch.setenv(file_cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    return Path(file_cache.users_folder())


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Writes an administrator's profile, which may be cached at once."""
    (tmp_path / "etc").mkdir()
    monkeypatch.setattr(store, "ADMINISTRATORS", tmp_path / "etc")
    monkeypatch.setattr(file_cache, "_SETTLED_NS", 0)

    def write(name, text):
        time.sleep(0.02)  # longer than a tick of the file system's clock
        (tmp_path / "etc" / f"{name}.toml").write_text(f"format = 1\n{text}")

    return write


def is_cached(name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(toml_format, "read")
        try:
            return bool(profile_cache.load(name))
        except AttributeError:
            return False


def test_a_change_anywhere_in_a_profiles_line_is_seen(own, monkeypatch):
    own("parent", 'extends = "instant"\nvendor = "A"')
    own("child", 'extends = "parent"')
    assert profile_cache.load("child").vendor == "A"
    assert is_cached("child", monkeypatch)
    own("parent", 'extends = "instant"\nvendor = "B"')
    assert profile_cache.load("child").vendor == "B"
    own("instant", 'extends = "instant"\nmodel = "nearer"')
    assert profile_cache.load("child").model == "nearer"


def test_a_file_that_has_just_changed_is_not_cached(own, monkeypatch):
    monkeypatch.setattr(file_cache, "_SETTLED_NS", 60 * 10**9)
    own("fresh", 'extends = "instant"')
    profile_cache.load("fresh")
    assert not is_cached("fresh", monkeypatch)


@pytest.mark.parametrize("flaw", ["open folder", "open entry", "another's", "damaged"])
def test_an_entry_that_cannot_be_trusted_is_not_used(own, cache, monkeypatch, flaw):
    profile_cache.load("instant")
    assert is_cached("instant", monkeypatch)
    (entry,) = cache.iterdir()
    other = os.geteuid() + 1
    {
        "open folder": lambda: cache.chmod(0o770),
        "open entry": lambda: entry.chmod(0o606),
        "another's": lambda: monkeypatch.setattr(os, "geteuid", lambda: other),
        "damaged": lambda: entry.write_bytes(entry.read_bytes()[:-9]),
    }[flaw]()
    assert not is_cached("instant", monkeypatch)
    assert profile_cache.load("instant").name == "instant"


def test_run_does_the_same_the_second_time_without_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")

    def run(trace, *options):
        """Return whether click was imported. swtpm ends as soon as it finds its client gone."""
        ours, theirs = socket.socketpair()
        ours.close()
        line = swtpm_timing("run", "--profile", "intel-ptt", *options, "--trace", tmp_path / trace)
        line += ["--", "swtpm", "socket", "--tpm2", "--tpmstate", f"dir={tmp_path}"]
        line += ["--fd", str(theirs.fileno()), "--flags", "not-need-init,startup-clear"]
        with theirs:
            done = subprocess.run(
                line,
                pass_fds=[theirs.fileno()],
                capture_output=True,
                text=True,
                timeout=60,
                check=False,
            )
        return " click\n" in done.stderr, done

    assert run("first")[0]
    assert not run("second")[0]
    first, second = (traces.read(tmp_path / name) for name in ("first", "second"))
    assert first.header == second.header
    assert [one.command for one in second] == ["TPM2_Startup"]
    assert run("third", "--seed", "1")[0]
    (tmp_path / "precious").write_text("no trace")
    assert "exists and is no trace" in run("precious")[1].stderr


def test_the_help_is_the_same_when_it_is_cached():
    usual = cli("--help", "profiles").stdout
    assert cli("--help").stdout == cli("--help").stdout == usual

"""Runs suites of another project, which get the plugin through its entry point."""

import os
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest

from fixtures.studies import CHIP, OTHER_CHIP


@pytest.fixture
def suite(tmp_path):
    def run(code, *arguments, status=0):
        (tmp_path / "test_theirs.py").write_text(textwrap.dedent(code))
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-v", "--strict-markers", "-W", "error", *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTEST_ADDOPTS": "-p no:hypothesispytest"},
            capture_output=True,
            text=True,
            check=False,
            timeout=900,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


def test_a_suite_that_uses_no_fixture_loads_nothing_more_and_sees_no_change(suite):
    code = """
        import sys
        def test_plain():
            ours = {name for name in sys.modules if name.startswith("swtpm_timing.")}
            assert ours == {"swtpm_timing.pytest_plugin", "swtpm_timing.errors"}
    """
    shown = suite(code, "--tpm-profile", CHIP)
    assert "::test_plain PASSED" in shown
    assert "TPM time" not in shown


def test_the_command_line_and_the_marker_choose_the_chip(suite, tmp_path):
    code = """
        import subprocess, time, pytest

        def test_any(timed_tpm):
            assert timed_tpm.records() == []
            start = time.monotonic()
            subprocess.run(["tpm2_getrandom", "8"], check=True, capture_output=True)
            _probe, record = timed_tpm.records("TPM2_GetRandom")
            assert 0 < record.charged_ms / 1000 <= time.monotonic() - start
            assert timed_tpm.trace.header["profile"] == timed_tpm.profile.name
            assert timed_tpm.options.seed == 4
            timed_tpm.clear()
            subprocess.run(["tpm2_pcrreset", "-T", timed_tpm.tcti, "16"], check=True)
            assert [one.command for one in timed_tpm.records()[1:]] == ["TPM2_PCR_Reset"]

        @pytest.mark.tpm_profile("instant", resource_manager=False)
        def test_bare(timed_tpm):
            subprocess.run(["tpm2_pcrreset", "16"], check=True)
            assert [row.command for row in timed_tpm.summary().commands] == ["TPM2_PCR_Reset"]

        @pytest.mark.tpm_profile("atmel-1.2", seed=9, mode="account")
        def test_pinned(timed_tpm):
            assert (timed_tpm.tpm_version, timed_tpm.options.seed) == ("1.2", 9)
            assert timed_tpm.data_socket.is_socket()
    """
    chips = (f"--tpm-profile={CHIP}", f"--tpm-profile={OTHER_CHIP}", "--tpm-option=seed=4")
    shown = suite(code, *chips, "--junit-xml=junit.xml")
    cases = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase")
    assert [case.get("name") for case in cases] == [
        *(f"test_any[{CHIP}]", f"test_any[{OTHER_CHIP}]", "test_bare[instant]"),
        "test_pinned[atmel-1.2]",
    ]
    assert cases[0].find(".//property[@name='tpm_commands']").get("value") == "2"
    assert "TPM time charged" in shown


def test_a_wrong_name_is_an_error_with_one_message(suite):
    code = """
        import pytest
        @pytest.mark.tpm_profile("infineon1.2")
        def test_name(timed_tpm): pass
        @pytest.mark.tpm_profile(sead=1)
        def test_option(timed_tpm): pass
    """
    shown = suite(code, status=1)
    assert "swtpm-timing: unknown profile 'infineon1.2' (did you mean infineon-1.2?)" in shown
    assert "unknown option 'sead' (did you mean seed?)" in shown
    assert "Traceback" not in shown


@pytest.mark.vm
def test_a_timed_vm_gets_the_test_s_files_and_profile(suite, tmp_path):
    (tmp_path / "draw.sh").write_text("tpm2 getrandom --hex 8")
    (tmp_path / "own.toml").write_text(f'format = 1\nextends = "{CHIP}"')
    code = """
        import pytest
        @pytest.mark.tpm_profile("own.toml")
        @pytest.mark.tpm_guest(files=["draw.sh"])
        def test_in_a_vm(timed_vm):
            assert len(timed_vm.run("sh draw.sh")) == 16
            assert timed_vm.records("TPM2_GetRandom")[0].charged_ms > 1
    """
    assert "1 passed" in suite(code)

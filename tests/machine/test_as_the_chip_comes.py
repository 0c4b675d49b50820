"""A new TPM has the chip's settings, room, quirks and failures."""

import csv
import re
from pathlib import Path

import pytest

from fixtures.cli import cli
from fixtures.programs import CHIP, on
from swtpm_timing import profiles, traces
from swtpm_timing.options import Options
from swtpm_timing.profiles import store
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm2 import Tpm2
from tools.chroots.tree import SOURCE

pytestmark = pytest.mark.usefixtures("in_own_folder")

PERSISTENT_AVAILABLE, MOST_IN_LIBTPMS = 0x209, 60
ACTIVE_BANKS = r"tpm2_getcap pcrs | sed -n 's/.* \(sha.*\): \[ 0.*/\1/p'"


def last_code():
    return [one.rc for one in traces.read("trace") if one.rc not in (0, 0x910)][-1]


def test_the_lockout_settings_are_the_chips():
    script = """
        tpm2_createprimary -Q -G ecc -c parent
        echo word | tpm2_create -Q -C parent -i - -p pin -c sealed
        for _ in $(seq 5); do tpm2_unseal -c sealed -p wrong || true; done
        tpm2_unseal -c sealed -p pin; tpm2_getcap properties-variable
    """
    shown = on(CHIP, script).stdout
    assert shown.startswith("word\n")
    found = re.findall(r"(?:MAX_AUTH_FAIL|LOCKOUT_INTERVAL|LOCKOUT_RECOVERY): (\w+)", shown)
    assert [int(one, 16) for one in found] == [32, 7200, 86400]


@pytest.mark.parametrize(
    ("chip", "flags", "banks"),
    [
        ("intel-ptt", (), ["sha256"]),
        ("infineon-slb9672", (), ["sha256"]),
        (CHIP, ("--pcr-banks", "sha1"), ["sha1"]),
    ],
)
def test_the_active_banks(chip, flags, banks):
    assert on(chip, ACTIVE_BANKS, *flags).stdout.split() == banks


def test_the_ek_certificates_are_at_the_chips_indices():
    shown = on("infineon-slb9665", "tpm2_getcap handles-nv-index").stdout
    assert shown.split()[1::2] == ["0x1C00002", "0x1C0000A"]


def test_a_state_that_exists_is_not_changed_and_stock_swtpm_opens_it():
    on("intel-ptt", ACTIVE_BANKS, "--state", "state")
    assert on(CHIP, ACTIVE_BANKS, "--state", "state").stdout.split() == ["sha256"]
    with swtpm.started("2.0", state=Path("state")) as stock:
        assert 0x1C00002 in Tpm2(stock.connection).handles(0x1000000)


def test_persistent_keys_run_out_and_trace_check_knows():
    script = """
        tpm2_createprimary -Q -G rsa -c key
        for n in $(seq 10 29); do tpm2_evictcontrol -Q -c key 0x810000$n || break; echo; done
    """
    assert (on("amd-ftpm-3.87", script).stdout, last_code()) == ("\n" * 7, 0x14B)
    assert on("amd-ftpm-3.87", script, "--no-persona").stdout == "\n" * 20
    assert (
        "TPM2_EvictControl"
        in cli("trace", "check", "trace", "--profile", "amd-ftpm-3.87", status=1).stdout
    )


def test_a_forgotten_session_ends_in_a_context_gap():
    script = """
        tpm2_startauthsession -S forgotten
        for _ in $(seq 120); do tpm2_startauthsession -S s && tpm2_flushcontext s || break; done
    """
    on("amd-ftpm-3.87", script)
    assert 0x901 in [one.rc for one in traces.read("trace")]


def test_a_new_tpm_has_the_room_that_runs_on_the_chip_showed():
    with (SOURCE / "profiles/measurements/variable-properties.csv").open() as file:
        runs = [row for row in csv.DictReader(file) if row["persistent_keys"]]
    for chip in {row["chip"] for row in runs} & set(profiles.names()):
        with swtpm.started("2.0", profiles.find(chip), Options(mode="account")) as running:
            room = Tpm2(running.connection).properties(PERSISTENT_AVAILABLE, 1)[
                PERSISTENT_AVAILABLE
            ]
        seen = [int(row["persistent_keys"]) for row in runs if row["chip"] == chip]
        assert min(*seen, MOST_IN_LIBTPMS) <= room <= max(seen), chip


@pytest.mark.parametrize(("chip", "salt"), [("infineon-slb9665-5.63", 222), (CHIP, 32)])
def test_the_length_of_a_pss_salt(chip, salt):
    script = f"""
        tpm2_createprimary -Q -G rsa2048:rsapss-sha256:null -c key \
            -a 'fixedtpm|fixedparent|sensitivedataorigin|userwithauth|sign'
        tpm2_readpublic -Q -c key -f pem -o public
        tpm2_sign -c key -s rsapss -f plain -o signed public
        openssl dgst -sha256 -verify public -signature signed \
            -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:{salt} public
    """
    assert on(chip, script).stdout == "Verified OK\n"


@pytest.mark.parametrize(("chip", "runs_on"), [("infineon-slb9670-7.62", True), (CHIP, False)])
def test_fixed_properties_run_on_into_the_variable_ones(chip, runs_on):
    with swtpm.started("2.0", profiles.find(chip), Options(mode="account")) as running:
        assert (0x200 in Tpm2(running.connection).properties(0x100, 127)) is runs_on


def test_a_fault_can_last_until_a_reset():
    script = "! tpm2_pcrreset 16; ! tpm2_pcrread sha256:0"
    on(CHIP, script, "--fault", "TPM2_PCR_Reset,answer=0x101,until=reset")
    assert {one.rc for one in list(traces.read("trace"))[1:]} == {0x101}


def test_the_slb_9672_names_itself_and_hyper_v_has_no_times():
    assert '"672"' in on("infineon-slb9672", "tpm2_getcap properties-fixed").stdout
    assert [one.name for one in store.real_chips() if not one.has_times] == ["microsoft-hyperv"]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (
            "-ID du fabricant : INTC\r\n-Version du fabricant : 600.18.0.0\r\n",
            "intel-ptt-600.18.0.0",
        ),
        (
            "ManufacturerIdTxt : NTC\nManufacturerVersionFull20 : 7.2.3.1\n",
            "nuvoton-npct75x-7.2.3.1",
        ),
        ("tpm_tis MSFT0101:00: 2.0 TPM (device-id 0x1B, rev-id 16)", "infineon-slb9670"),
        (
            "TPM2_PT_REVISION: 0x8A TPM2_PT_MANUFACTURER: 0x49465800"
            " TPM2_PT_VENDOR_STRING_1: 0x534C4D39"
            " TPM2_PT_VENDOR_STRING_2: 0x36373000 TPM2_PT_FIRMWARE_VERSION_1: 0xD000B",
            "infineon-slb9670-7.85",
        ),
    ],
)
def test_match_reads_what_windows_and_linux_print(text, name):
    Path("pasted").write_text(text)
    assert name in cli("profiles", "match", "pasted").stdout.partition("\n\n")[0]


def test_wolfcrypts_benchmark_is_refused():
    Path("log").write_text(
        "wolfCrypt Benchmark\nECDSA 256 sign 9 ops took 1.0 sec, avg 111.0 ms, 9.0 ops/sec\n"
    )
    assert "wolfCrypt" in cli("profiles", "import", "log", "-o", "out.toml", status=2).stderr

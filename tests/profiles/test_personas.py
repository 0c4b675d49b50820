"""Personas in files, and the commands that show, filter and match them."""

import json
import subprocess

import pytest

from fixtures.cli import cli, swtpm_timing
from swtpm_timing import profiles
from swtpm_timing.errors import InputError
from swtpm_timing.measuring.matching import match
from swtpm_timing.options import Options
from swtpm_timing.profiles import store, toml_writer
from swtpm_timing.profiles.model import persona_digest
from swtpm_timing.tpm import capabilities, swtpm

CHIP = "infineon-slb9670-7.85"
ORIGIN = 'basis = "assumed"\nsource = "what if"\n'
PASTED = """\
me@laptop:~$ sudo tpm2_getcap properties-fixed
TPM2_PT_REVISION:
  raw: 0x8A
  value: 1.38
TPM2_PT_MANUFACTURER:
  raw: 0x49465800
  value: "IFX"
TPM2_PT_VENDOR_STRING_1:
  raw: 0x534C4239
  value: "SLB9"
TPM2_PT_VENDOR_STRING_2:
  raw: 0x36373000
  value: "670"
TPM2_PT_FIRMWARE_VERSION_1:
  raw: 0x70055
TPM2_PT_FIRMWARE_VERSION_2:
  raw: 0x11CB00
me@laptop:~$
"""
OF_TOOLS_3 = """\
TPM_PT_REVISION:               1.38
TPM_PT_MANUFACTURER:           0x49465800
TPM_PT_VENDOR_STRING_1:
  as UINT32:                   0x534c4239
  as string:                   "SLB9"
TPM_PT_VENDOR_STRING_2:
  as string:                   "670"
TPM_PT_FIRMWARE_VERSION_1:     0x00070055
TPM_PT_FIRMWARE_VERSION_2:     0x0011cb00
"""


@pytest.fixture(scope="module")
def shipped():
    return [profiles.find(name) for name in profiles.names()]


def changed(folder, table, base=CHIP):
    (folder / "own.toml").write_text(f'format = 1\nextends = "{base}"\n{table}\n{ORIGIN}')
    return profiles.load(folder / "own.toml")


def test_a_change_keeps_the_rest_and_leaves_the_digest_of_the_costs_alone(tmp_path):
    base = profiles.find(CHIP)
    own = changed(tmp_path, '[persona.commands]\nhas = "encryptdecrypt2"\nunknown = ["0x191"]')
    names = ("TPM2_EncryptDecrypt2", "TPM2_CreateLoaded", "TPM2_Sign", "TPM2_EncryptDecrypt")
    assert [own.persona.has("commands", name) for name in names] == [True, None, True, False]
    assert (own.persona.lists["commands"].basis, own.persona.values) == (
        "assumed",
        base.persona.values,
    )
    assert profiles.digest(own) == profiles.digest(base)
    assert persona_digest(own.persona) != persona_digest(base.persona)
    toml_writer.write_whole(own, tmp_path / "copy/own.toml")
    assert persona_digest(profiles.load(tmp_path / "copy/own.toml").persona) == persona_digest(
        own.persona
    )


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('[persona.curves]\nlacks = ["p265"]', r"persona.curves.lacks: 'p265' is not .* p256"),
        ('[persona.curves]\nhas = ["p384"]\nlacks = ["ecc384"]', "also in another list"),
        ('[persona.curve]\nhas = ["p384"]', "did you mean curves"),
        ('[persona.identity]\nmanufacturer = "Infineon"', "at most four"),
        ("[persona.limits]\nmax_digest = 20", "at least 32"),
        ("[persona.limits]\nnv_buffer = 512", "did you mean nv_buffer_max"),
    ],
)
def test_a_mistake_is_named(tmp_path, table, cause):
    with pytest.raises(InputError, match=cause):
        changed(tmp_path, table)


def test_only_a_tpm2_has_one(tmp_path):
    with pytest.raises(InputError, match=r"only a TPM 2\.0"):
        changed(tmp_path, '[persona.curves]\nhas = ["p384"]', "infineon-1.2")


def test_every_real_tpm_2_has_one_and_asking_for_one_that_is_not_there_is_refused():
    assert [
        one.name for one in store.real_chips() if one.tpm_version == "2.0" and not one.persona
    ] == []
    line = ("--profile", "instant", "--persona", "--", "swtpm", "socket", "--tpm2")
    assert "has no persona" in cli("run", *line, status=2).stderr


def test_list_filters_by_what_is_known():
    def names(*flags):
        return {one["name"] for one in json.loads(cli("profiles", "list", "--json", *flags).stdout)}

    assert names("--has", "RSA3072", "--has", "ecc384") >= {
        *("amd-ftpm-6.24", "nuvoton-npct75x-7.2.3.1", "infineon-slb9672"),
        *("stmicro-st33", "stmicro-st33-1.512", "stmicro-st33-1.769"),
    }
    assert CHIP not in names("--has", "RSA3072")
    lacking = names("--lacks", "TPM2_CreateLoaded", "--lacks", "aes256")
    assert "infineon-slb9665" in lacking
    assert not lacking & {CHIP, "infineon-slb9670-7.40", "infineon-slb9672", "instant"}
    assert "did you mean sha384" in cli("profiles", "list", "--has", "sha348", status=2).stderr


def test_show_says_where_libtpms_has_less():
    shown = json.loads(cli("profiles", "show", "intel-ptt-600.18.0.0", "--json").stdout)["persona"]
    assert "sm3_256" in shown["libtpms_lacks"]["algorithms"]
    assert "nv_buffer_max 2048 against 1024" in shown["libtpms_lacks"]["limits"]
    text = cli("profiles", "show", CHIP).stdout
    assert all(part in text for part in ('manufacturer="IFX"', "has: p256, bn256", "aes256"))


@pytest.mark.parametrize(
    "text",
    [
        PASTED,
        PASTED.replace("\n", "\r\n"),
        PASTED.lower(),
        "".join(f"> {line}\n" for line in PASTED.splitlines()),
        " ".join(PASTED.split()),
        OF_TOOLS_3,
    ],
)
def test_every_way_to_paste_gives_the_same(text):
    assert capabilities.getcap_properties(text) == {
        "revision": 138,
        "manufacturer": 0x49465800,
        "vendor_string_1": 0x534C4239,
        "vendor_string_2": 0x36373000,
        "firmware_version_1": 0x70055,
        "firmware_version_2": 0x11CB00,
    }


def test_every_chip_is_its_own_exact_match(shipped):
    for profile in shipped:
        if (
            profile.persona
            and "firmware_version_1" in profile.persona.values
            and not profile.parent
        ):
            found = match(profile.persona.values, shipped)
            is_whole = "firmware_version_2" in profile.persona.values
            assert (found.name, found.exact, found.differences) == (profile.name, is_whole, [])


@pytest.mark.parametrize(
    ("text", "name", "differing"),
    [
        (PASTED.replace("0x70055", "0x70056"), CHIP, ["firmware"]),
        (PASTED.partition("TPM2_PT_FIRMWARE_VERSION_2")[0], CHIP, []),
        (
            PASTED.replace("0x36373000", "0x36373200")
            .replace("0x70055", "0xF0017")
            .replace("0x8A", "0x9F"),
            "infineon-slb9672",
            ["firmware"],
        ),
    ],
)
def test_any_other_gets_the_nearest_and_how_it_differs(shipped, text, name, differing):
    found = match(capabilities.getcap_properties(text), shipped)
    assert (found.name, found.exact) == (name, False)
    assert [one.property for one in found.differences] == differing


def test_match_reads_standard_input_a_file_or_a_tpm(tmp_path):
    line = swtpm_timing("profiles", "match", "--json")
    printed = json.loads(subprocess.check_output(line, input=PASTED.encode("utf-8-sig")))
    assert (printed["name"], printed["exact"]) == (CHIP, True)
    with swtpm.started(
        "2.0", profiles.find("amd-ftpm-3.42"), Options(mode="account"), persona=True
    ) as tpm:
        tpm.connection.close()
        assert " is amd-ftpm-3.42\n" in cli("profiles", "match", "--device", tpm.data_socket).stdout
    (tmp_path / "other").write_text(PASTED.replace("0x70055", "0x70056"))
    for text, cause in [
        ("hello", "no manufacturer"),
        (PASTED + PASTED.replace("8A", "8B"), "two values"),
    ]:
        (tmp_path / "bad").write_text(text)
        assert cause in cli("profiles", "match", tmp_path / "bad", status=2).stderr

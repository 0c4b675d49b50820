"""Profiles as users write them."""

import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fixtures.cli import cli
from fixtures.tpms import PAPER_PRO
from swtpm_timing import profiles
from swtpm_timing.errors import InputError
from swtpm_timing.launch import compiler
from swtpm_timing.options import Options
from swtpm_timing.profiles import store

HEAD = 'format = 1\nextends = "infineon-1.2"\n'
CITED = 'basis = "assumed", source = "a test"'
COMMAND = '[[commands]]\nin_bytes = 1\nout_bytes = 1\nbasis = "measured"\nsource = "x"\n'


def cost(fields, op="command"):
    return f"{HEAD}[costs]\n{op} = {{ {fields}, {CITED} }}"


def load(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return profiles.load(folder / name)


def figures(profile):
    return {op: round(cost.time_ms, 9) for op, cost in profile.costs.items()}


@pytest.mark.parametrize(
    "text",
    [
        PAPER_PRO,
        PAPER_PRO.replace("\n", "\r\n"),
        PAPER_PRO.replace("\n", "\r"),
        "\ufeff" + PAPER_PRO,
        PAPER_PRO.upper(),
        PAPER_PRO.replace(": ", ":\t"),
        PAPER_PRO.replace(": ", "\t"),
        PAPER_PRO.replace(": ", " = "),
        PAPER_PRO.replace(": ", ":"),
        PAPER_PRO.replace("# ", ""),
        PAPER_PRO.replace("\n", "  # a comment\n\n"),
        *(re.sub(r"(\d)\n", rf"\1{gap}", PAPER_PRO) for gap in (" ", "\t", ", ", "; ", ",")),
    ],
)
def test_a_pro_file_reads_the_same_however_it_is_saved(tmp_path, text):
    profile = load(tmp_path, "chip.PRO", text)
    assert figures(profile) == figures(profiles.find("infineon-1.2-paper"))
    assert profile.tpm_version is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sign", "sing", "line 7: sing: unknown key (did you mean sign?)"),
        ("308.88", "-1", "line 7: sign: must not be negative"),
        ("308.88", "inf", "line 7: sign: must be a finite number"),
        ("308.88", "1e999", "line 7: sign: must be finite"),
        ("308.88", "308,88", "line 7: sign: must be a finite number such as"),
        ("308.88", "", "line 7: sign: missing number"),
        ("sign: 308.88", "", "missing sign"),
        ("sign", "decrypt", "line 7: decrypt: given twice"),
    ],
)
def test_a_broken_pro_file_is_refused(tmp_path, old, new, message):
    with pytest.raises(InputError, match=re.escape(f"chip.pro: {message}")):
        load(tmp_path, "chip.pro", PAPER_PRO.replace(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEAD + 'vendr = "x"', "vendr: unknown key (did you mean vendor?)"),
        (cost("time_ms = 1", "rsa_sign_2047"), "costs.rsa_sign_2047: unknown key"),
        (cost("time_s = 1"), "costs.command.time_s: unknown key"),
        (cost("time_ms = -1"), "costs.command.time_ms: must not be negative"),
        (cost("time_ms = inf"), "costs.command.time_ms: must be a finite number"),
        (cost("time_ms = nan"), "costs.command.time_ms: must be a finite number"),
        (cost("time_ms = 1e30"), "costs.command.time_ms: must be at most"),
        (cost("time_ms = " + "9" * 400), "costs.command.time_ms: must be at most"),
        (cost("time_ms = true"), "costs.command.time_ms: must be a number"),
        (cost('time_ms = "1"'), "costs.command.time_ms: must be a number"),
        (cost("energy_mj = 1"), "costs.command.time_ms: missing"),
        (cost("time_ms = 1, energy_mj = 1"), "costs.in_byte: energy_mj must be given for every"),
        (cost("time_ms = 2, quantiles_ms = { p0 = 1 }"), "costs.command.quantiles_ms: needs p0"),
        (cost("time_ms = 9, quantiles_ms = { p0 = 1, p100 = 2 }"), "costs.command.time_ms: is the"),
        (cost("time_ms = 1, pool_primes = 2", "rsa_keygen_2048"), "costs.rsa_keygen_2048.pool_"),
        (HEAD + "[costs]\ncommand = { time_ms = 1 }", "costs.command.source: missing"),
        (HEAD + COMMAND + 'command = "TPM_Sael"', "commands[1].command: unknown command TPM_Sael"),
        (HEAD + COMMAND + 'command = "TPM2_Sign"', "commands[1].command: TPM2_Sign is no command"),
        (HEAD + 'tpm_version = "2.0"', "tpm_version: is 2.0, but infineon-1.2 is a TPM 1.2"),
        ("format = 1", "costs.command: missing"),
        ("format = 2\nnew = 1", "format 2 is newer than this release, which reads format 1"),
        (HEAD + '[sources]\ntpm_version = "1.2"', "sources.tpm_version: move it above"),
        (
            cost("time_ms = 1, quantiles_ms = { p0 = 1, p5 = 1, p05 = 2, p100 = 2 }"),
            "costs.command.quantiles_ms.p05: this percentile is given twice",
        ),
        (
            "format =\u00a01",
            "not valid TOML: Invalid value (at line 1, column 9): a NO-BREAK",
        ),
        ("a." * 200_000 + "a = 1", "a key has more than 32 parts"),
        (HEAD + "vendor = 0x" + "f" * 5000, "vendor: must be text in quotes, not "),
        (HEAD + "ram_bytes = " + "9" * 5000, "a number has too many digits"),
        ("", "format: missing"),
        ('format = 1\nextends = "nothing"', "extends: unknown profile 'nothing'"),
        ('format = 1\nextends = "null"', "extends: unknown profile 'null': that is one of swtpm's"),
        ('format = 1\nextends = "chip"', "extends: the profiles form a loop"),
        ("format = ", "not valid TOML"),
        ("a = " + "[" * 5000, "values are nested too deeply"),
        ("#" * (2 << 20), "larger than the limit"),
        (HEAD.encode("utf-16"), "not UTF-8 text"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_broken_profile_is_refused_with_file_place_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=re.escape(f"chip.toml: {message}")):
        load(tmp_path, "chip.toml", content)


def test_a_loop_is_shown_whole(tmp_path):
    (tmp_path / "a.toml").write_text('format = 1\nextends = "b"')
    (tmp_path / "b.toml").write_text('format = 1\nextends = "./a.toml"')
    result = cli("profiles", "check", tmp_path / "a.toml", status=2)
    assert "a.toml -> b.toml -> a.toml" in result.stderr


def test_line_ends_and_a_bom_do_not_matter(tmp_path):
    shipped = profiles.find("infineon-1.2")
    saved = "\ufeff" + shipped.path.read_text().replace("\n", "\r\n")
    assert profiles.digest(load(tmp_path, "chip.toml", saved)) == profiles.digest(shipped)


@pytest.mark.parametrize("name", ["../instant", "/etc/passwd", "", "a\nb", ".hidden"])
def test_a_name_is_never_a_path(name):
    with pytest.raises(InputError, match="not the name of a profile"):
        profiles.find(name)


def test_the_administrators_profiles_come_first_but_change_no_other(tmp_path, monkeypatch):
    before = profiles.digest(profiles.find("infineon-1.2"))
    monkeypatch.setattr(store, "ADMINISTRATORS", tmp_path)
    own = cost("time_ms = 1").replace("infineon-1.2", "infineon-1.2-paper")
    (tmp_path / "infineon-1.2-paper.toml").write_text(own)
    assert profiles.find("infineon-1.2-paper").costs["command"].time_ms == 1
    assert profiles.digest(profiles.find("infineon-1.2")) == before


def test_every_shipped_profile_checks_and_is_listed():
    listed = json.loads(cli("profiles", "list", "--json").stdout)
    assert all({"name", "tpm_version", "vendor", "firmware"} <= row.keys() for row in listed)
    assert cli("profiles", "check").stdout.count(": ok") == len(listed) >= 9


def test_show_gives_each_figures_basis_and_source():
    shown = json.loads(cli("profiles", "show", "infineon-1.2", "--json").stdout)
    assert all(figure["source"] for figure in [*shown["costs"].values(), *shown["commands"]])
    assert shown["costs"]["rsa_keygen_2048"]["basis"] == "assumed"
    assert "Gunupudi and Tate" in cli("profiles", "show", "infineon-1.2").stdout


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_a_damaged_profile_either_runs_or_is_refused(tmp_path, data):
    text = profiles.find("infineon-1.2").path.read_text()
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.integers(0, 8))
    insert = data.draw(st.text('0123456789e-+."[]{}=\n _a', max_size=4))
    try:
        profile = load(tmp_path, "chip.toml", text[:start] + insert + text[end:])
    except InputError as error:
        assert "chip.toml" in str(error)
    else:
        assert compiler.pricer(profile, Options())

"""A digest follows a profile's figures alone, and a copy of a profile keeps it."""

import pytest

from swtpm_timing import profiles
from swtpm_timing.launch import compiler
from swtpm_timing.launch.settings import Settings
from swtpm_timing.profiles import gaps, toml_writer

CITED = 'basis = "assumed", source = "a test"'
SIGN = f"costs.rsa_sign_2048 = {{ time_ms = 100, {CITED} }}\n"
SEAL = (
    'commands = [{ command = "TPM_Seal", time_ms = 300, in_bytes = 1, out_bytes = 1,'
    f" ops.rsa_sign_2048 = 1, {CITED} }}]\n"
)
MEMORY = f"memory.mldsa_sign_44 = {{ size_bytes = 10, {CITED} }}\n"


@pytest.fixture
def chain(tmp_path):
    """Makes a profile of files that each extend the one before."""

    def make(*texts):
        parent = "infineon-1.2-paper"
        for number, text in enumerate(texts):
            (tmp_path / f"{number}.toml").write_text(f'format = 1\nextends = "{parent}"\n{text}')
            parent = f"{number}.toml"
        return profiles.load(tmp_path / parent)

    return make


def test_labels_sources_spelling_and_aliases_do_not_count(chain):
    other = (SEAL + SIGN).replace("a test", "a lab").replace("100", "1e2").replace("Seal", "seal")
    assert profiles.digest(chain(SIGN + SEAL)) == profiles.digest(
        chain(other + MEMORY, 'vendor = "Other"\nram_bytes = 10')
    )


def test_each_change_to_a_charge_counts(chain):
    chains = [
        [SIGN + SEAL],
        [SEAL, SIGN],  # the correction is worked out under other costs
        [SIGN.replace("100", "100.000001") + SEAL],
        [SIGN.replace("assumed", "derived") + SEAL],
        [SIGN.replace("100,", "100, quantiles_ms = { p0 = 90, p100 = 110 },") + SEAL],
        [SIGN + SEAL.replace("in_bytes = 1", "in_bytes = 2")],
        [SIGN + SEAL.replace("300,", "300, in_byte_ms = 1,")],
        [SIGN + SEAL.replace("300,", '300, variant = "rsa2048",')],
        [SIGN + SEAL + MEMORY + "ram_bytes = 9"],
    ]
    assert len({profiles.digest(chain(*texts)) for texts in chains}) == len(chains)


def test_a_release_that_adds_an_op_changes_no_digest(monkeypatch):
    profile = profiles.find("infineon-1.2")
    before = compiler.compile_settings(profile, Settings())
    filled = gaps.filled
    monkeypatch.setattr(compiler, "_rule_lines", lambda _: {})  # this plugin's pricer lacks the op
    monkeypatch.setattr(gaps, "filled", lambda costs: filled(costs) | {"new": costs["command"]})
    after = compiler.compile_settings(profiles.find(profile.name), Settings())
    assert compiler.header_of(after)["digest"] == compiler.header_of(before)["digest"]


@pytest.mark.parametrize("name", ["mldsa-low-memory", "zaurus-ecc", "dtpm3-prime-pool", None])
def test_a_copy_is_charged_alike(chain, tmp_path, name):
    profile = profiles.find(name) if name else chain(SEAL, SIGN + SEAL + MEMORY + "ram_bytes = 9")
    path = tmp_path / f"copy/{profile.name}.toml"
    toml_writer.write_whole(profile, path)
    copy = profiles.load(path)
    assert compiler.compile_settings(copy, Settings()) == compiler.compile_settings(
        profile, Settings()
    )

"""A study has each chip's persona, unless it says otherwise."""

from fixtures.cli import study
from fixtures.studies import write_script_study
from swtpm_timing.studies import definition, store

CHIP = "infineon-slb9670"


def test_each_profile_has_its_persona_if_there_is_one(tmp_path):
    def cells(top):
        (tmp_path / "study.toml").write_text(
            f'format = 1\nprofiles = ["{CHIP}", "instant", "infineon-1.2"]\nrepeats = 1\n{top}\n'
            "[scenarios.sealed-storage]\n"
        )
        loaded = definition.load(tmp_path / "study.toml")
        found = {(cell.profile, cell.workload.tpm_version): cell for cell in loaded.manifest.cells}
        return found, [key for key, cell in found.items() if loaded.plans[cell.id].persona_of]

    (usual, having), (off, none) = cells(""), cells("persona = false")
    assert (having, none) == ([(CHIP, "2.0")], [])
    assert [key for key, cell in usual.items() if cell.other_options.get("persona")] == having
    assert [key for key, cell in usual.items() if cell.id != off[key].id] == having


def test_a_failure_names_what_the_persona_refused_and_how_to_turn_it_off(tmp_path):
    script = "tpm2_createprimary -Q -G ecc384"
    said = study("run", write_script_study(tmp_path / "on.toml", script), status=1).stderr
    assert f"The persona of {CHIP} refused TPM2_CreatePrimary" in said
    assert "persona = false" in said
    study("run", write_script_study(tmp_path / "off.toml", script, "persona = false"))
    assert store.load(tmp_path / "off.results").finished[1].tpm.count

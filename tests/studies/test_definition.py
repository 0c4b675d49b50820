import io
import tarfile

import pytest

from fixtures.cli import study
from fixtures.studies import CHIP
from swtpm_timing.errors import InputError
from swtpm_timing.studies import definition, execution

TOP = f'format = 1\nprofiles = ["{CHIP}"]\n'
APP = '[scenarios.app]\ncommand = "./app.sh"\n'


@pytest.fixture
def load(tmp_path):
    def loaded(text):
        (tmp_path / "study.toml").write_text(text)
        return definition.load(tmp_path / "study.toml")

    return loaded


def ids(loaded):
    return [cell.id for cell in loaded.manifest.cells]


def test_cells_are_workloads_by_fitting_profiles_by_repeats_with_a_stock_baseline(load):
    cells = load(
        f'format = 1\nprofiles = ["infineon-1.2", "{CHIP}", "instant"]\nrepeats = 2\nseed = 7\n'
        "[scenarios.sealed-storage]\nparameters.bytes = [100, 200, '100']\n"
    ).manifest.cells
    assert len({cell.id for cell in cells}) == len(cells) == 2 * 2 * 3 * 2
    assert {(cell.workload.tpm_version, cell.profile) for cell in cells} == {
        *(("1.2", name) for name in (None, "infineon-1.2", "instant")),
        *(("2.0", name) for name in (None, CHIP, "instant")),
    }
    assert {(cell.repeat, cell.options.seed) for cell in cells if cell.profile} == {(1, 7), (2, 8)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "format 2 is newer than this release, which reads format 1"),
        ("name = 'a\u2028b'\n" + TOP + APP, "name: a name must be one line"),
        ('format = 1\nprofiles = ["own.toml"]\n' + APP, "own.toml: No such file"),
        (TOP + APP + "parameters.a = [1, true]", "parameters.a: has values that count as one"),
        (TOP + APP + "parameters.a = 0x" + "f" * 5000, "parameters.a: must fit in 64 bits"),
        (TOP + "repeats = \n", "line 3"),
        (TOP + "repeat = 3\n" + APP, "repeat: unknown key (did you mean repeats?)"),
        (TOP + "repeats = 0\n" + APP, "repeats: must be at least 1"),
        (TOP + "repeats = 9000\n" + APP, "repeats: the study would have 18000 cells"),
        (TOP + 'mode = "fast"\n' + APP, "mode: must be one of delay, account"),
        (TOP, "scenarios: missing"),
        ("format = 1\n" + APP, "profiles: missing"),
        ('format = 1\nprofiles = ["infineon1.2"]\n' + APP, "profiles: unknown profile"),
        (TOP + "[scenarios.sealed-storag]", "scenarios.sealed-storag: no shipped scenario"),
        (TOP + "[scenarios.sealed-storage]\nfiles = []", "sealed-storage.files: is for an app"),
        (TOP + "[scenarios.sealed-storage]\nparameters.bytes = [99, 1]", "parameters.bytes: bytes"),
        (TOP + "[scenarios.sealed-storage]\nparameters.byte = 99", "did you mean bytes?"),
        (TOP + APP + 'tpm_version = "1.2"', "scenarios.app: runs on TPM 1.2, but none"),
        (TOP + APP + 'tpm_version = "3"', 'scenarios.app.tpm_version: must be "2.0" or "1.2"'),
        (TOP + APP + 'files = ["app.sh"]', "scenarios.app.files: there is no"),
        (TOP + APP + 'packages = ["a b"]', "scenarios.app.packages: 'a b' is not"),
        (TOP + APP + 'playbook = "."', "scenarios.app.playbook:"),
        (TOP + APP + 'playbook = "study.toml"', "scenarios.app.playbook:"),
        (TOP + APP + "memory_mib = 1", "scenarios.app.memory_mib: must be at least"),
        (TOP + APP + 'user = "ada"', "scenarios.app.user: belongs to an `image`"),
        (TOP + APP + 'base = "debian-11"', "base: must be one of debian-12, debian-13"),
        (TOP + APP + 'boot = {target = "a", console = "b"}', "boot.console: cannot go with target"),
        (TOP + APP + 'boot.which = "second"', 'boot.which: must be "first", "later" or both'),
        (TOP + APP + 'boot.which = "first"\nprepare = "true"', "only a later one is left"),
        (TOP + APP + "boot = {}\nvm = false", "boot: is for a VM"),
        (TOP + APP + 'image = "study.toml"\nssh_key = "study.toml"', "is not a qcow2 image"),
        (TOP + APP + 'image = "study.toml"\npackages = ["jq"]', "packages: cannot go with"),
        (TOP + APP + "parameters.a-b = 1", "scenarios.app.parameters.a-b: names a shell variable"),
        (TOP + APP + "parameters.a = []", "scenarios.app.parameters.a: must be"),
        (TOP + APP + "parameters.a = nan", "scenarios.app.parameters.a: must be finite"),
        (TOP + APP + 'parameters.a = "\\u0000"', "scenarios.app.parameters.a: holds a NUL"),
        (TOP + APP + "".join(f"parameters.p{n} = [0, 1]\n" for n in range(60)), "the limit"),
        (TOP + APP + "[[budgets]]\nphase = 'a'", "budgets[1].max_charged_ms: missing"),
        (TOP + APP + "[[budgets]]\nmax_count = 1\nscenario = 'ap'", "(did you mean app?)"),
        (TOP + APP + "[[budgets]]\nmax_count = 1\ncommand = 'TPM2_Sing'", "mean TPM2_Sign?"),
        (TOP + APP + "[[budgets]]\nmax_count = 0\ncommand = 'TPM_Sign'", "TPM 2.0 has no TPM_Sign"),
        (TOP + APP + "[tolerance]\ncount_percent = -1", "tolerance.count_percent: must not be"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_reported_with_its_place_before_anything_starts(
    text, message, tmp_path, monkeypatch
):
    monkeypatch.delattr(execution, "temporary_lab")
    path = tmp_path / "study.toml"
    path.write_text(text)
    said = study("run", path, status=2)
    assert said.stderr.startswith(f"{path}: ")
    assert message in said.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_from_another_editor_gives_the_same_cells(load):
    plain = ids(load(TOP + 'mode = "account"\n' + APP))
    assert ids(load("\ufeff" + (TOP + 'mode = "Account"\n' + APP).replace("\n", "\r\n"))) == plain


def test_a_cell_s_id_follows_what_decides_its_result_and_nothing_else(load, tmp_path):
    text = TOP + APP + 'files = ["."]\n'
    script = tmp_path / "app.sh"
    script.write_text("true")
    before = ids(load(text))

    (tmp_path / "old/cells").mkdir(parents=True)
    (tmp_path / "old/study.json").write_text("{}")
    script.touch()
    assert ids(load(text + "[[budgets]]\nmax_count = 1")) == before
    assert ids(load("repeats = 4\n" + text))[: len(before)] == before

    assert set(ids(load("scale = 2\n" + text))) & set(before) == set(before[::2])  # stock's stay
    script.write_text("false")
    assert not set(ids(load(text))) & set(before)


def test_files_keep_their_places_and_those_from_outside_go_by_their_last_name(tmp_path):
    for name in ("study/bin/app", "build/lib/a.so", "study/bin/.git/config"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o700 if name.endswith("app") else 0o600)
    path = tmp_path / "study/study.toml"
    path.write_text(TOP + APP + 'files = ["bin", "../build/lib"]')
    plan = next(iter(definition.load(path).plans.values()))
    with tarfile.open(fileobj=io.BytesIO(plan.scenario.archive)) as tar:
        assert {one.name: one.mode for one in tar} == {"bin/app": 0o755, "lib/a.so": 0o644}


def test_only_packages_and_the_playbook_s_folder_decide_the_image(load, tmp_path):
    (tmp_path / "guest").mkdir()
    (tmp_path / "guest/playbook.yml").write_text("- hosts: all\n")

    def layer(script, setting):
        (tmp_path / "app.sh").write_text(script)
        (tmp_path / "guest/app.conf").write_text(setting)
        keys = 'files = "app.sh"\npackages = ["jq"]\nplaybook = "guest/playbook.yml"'
        return next(iter(load(TOP + APP + keys).plans.values())).scenario.layer

    first = layer("true", "a")
    assert (first.packages, first.playbook) == (["jq"], tmp_path / "guest/playbook.yml")
    assert layer("false", "a") == first != layer("true", "b")


@pytest.mark.parametrize("name", ["Disk\u00a0key", "Schlüssel 👩\u200d🔬"])
def test_a_name_may_be_any_line_of_text(load, name):
    assert load(f'name = "{name}"\n' + TOP + APP).manifest.name == name


def test_a_profile_s_files_travel_with_the_study(load, tmp_path):
    (tmp_path / "chips").mkdir()
    (tmp_path / "base.toml").write_text(f'format = 1\nextends = "{CHIP}"')
    (tmp_path / "chips/own.toml").write_text('format = 1\nextends = "../base.toml"')
    loaded = load(f'format = 1\nprofiles = ["chips/own.toml", "{CHIP}"]\n' + APP)
    assert {cell.profile for cell in loaded.manifest.cells} == {None, "own", CHIP}
    assert loaded.files == {tmp_path / "base.toml", tmp_path / "chips/own.toml"}


def test_two_profiles_of_one_name_are_refused(load, tmp_path):
    (tmp_path / "instant.toml").write_text(f'format = 1\nextends = "{CHIP}"')
    with pytest.raises(InputError, match="two are named instant"):
        load('format = 1\nprofiles = ["instant.toml", "instant"]\n' + APP)


def test_a_scenario_has_no_stock_cells_where_it_needs_an_extension(load):
    manifest = load(
        f'format = 1\nprofiles = ["{CHIP}", "atmel-1.2"]\nrepeats = 1\n[scenarios.oracle]\n'
        '[[budgets]]\nmax_count = 1\ncommand = "TPM_HMAC"\n'  # the extension's own
        '[[budgets]]\nmax_count = 1\ncommand = "tpm2_sign"\n'
    ).manifest
    cells = [(cell.workload.tpm_version, cell.profile) for cell in manifest.cells]
    assert cells == [("1.2", "atmel-1.2"), ("2.0", None), ("2.0", CHIP)]
    assert [budget.command for budget in manifest.budgets] == ["TPM_HMAC", "TPM2_Sign"]

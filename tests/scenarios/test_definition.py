import json
import re

import pytest

from fixtures.cli import cli
from swtpm_timing.errors import InputError
from swtpm_timing.scenarios import definition, runner

HEAD = 'format = 1\ntpm_versions = ["2.0"]\n'
PARAMETERS = """
[parameters]
calls = { default = 3, minimum = 1, maximum = 9 }
seconds = { default = 1.5 }
key = { default = "rsa", choices = ["rsa", "ecc"] }
hashed = { default = false }
"""


@pytest.fixture
def load(tmp_path):
    def load(text, code="def main(run): pass"):
        (tmp_path / "scenario.toml").write_text(text, newline="")
        (tmp_path / "scenario.py").write_text(code)
        return definition.find(str(tmp_path))

    return load


def test_a_file_from_windows_reads_as_a_clean_one(load):
    text = HEAD + PARAMETERS
    assert load("\ufeff" + text.replace("\n", "\r\n")) == load(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "format: missing"),
        ("format = 2", "format 2 is newer"),
        ("format = ", "at end of document"),
        ('format = 1\ntpm_versions = ["3"]', "tpm_versions: must list"),
        (HEAD + 'package = ["a"]', "package: unknown key (did you mean packages?)"),
        (HEAD + "packages = 3", "packages: must be a list"),
        (HEAD + 'packages = ["-o x"]', "not the name of a Debian package"),
        (HEAD + 'name = "../x"', "a name has at most"),
        (HEAD + "[guests.a]\nmemory = 512", "guests.a.memory: unknown key"),
        (HEAD + "[guests.a]\nmemory_mib = 16", "guests.a.memory_mib: must be at least"),
        (HEAD + '[guests.a]\nboot_loader = "/a"\nprepare = "b"', "boot_loader: rules out"),
        (HEAD + '[guests."a;b"]', "a name has at most"),
        (HEAD + "[parameters]\nn = 3", "parameters.n: must be a table"),
        (HEAD + "[parameters.n]\ndefault = [1]", "default: must be one value"),
        (HEAD + '[guests.a]\nuses_tpm = "no"', "uses_tpm: must be true or false"),
        (HEAD + "summary = " + "[" * 5000, "nested too deeply"),
        (HEAD + "[parameters.n]", "parameters.n.default: missing"),
        (HEAD + "[parameters.n]\ndefault = 0\nminimum = 1", "n must be from 1"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, text, cause):
    with pytest.raises(InputError, match=rf"scenario\.toml: .*{re.escape(cause)}"):
        load(text)


def test_a_value_gets_the_type_of_its_default(load):
    values = load(HEAD + PARAMETERS).values({"calls": " 4", "seconds": 2, "hashed": "True"})
    assert json.dumps(values) == '{"calls": 4, "seconds": 2.0, "key": "rsa", "hashed": true}'


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"call": "1"}, "did you mean calls"),
        ({"calls": "1.5"}, "a whole number"),
        ({"calls": "10"}, "from 1 to 9"),
        ({"seconds": "inf"}, "finite"),
        ({"key": "dsa"}, "one of rsa, ecc"),
        ({"hashed": "maybe"}, "true or false"),
    ],
)
def test_a_bad_value_is_refused(load, given, cause):
    with pytest.raises(InputError, match=cause):
        load(HEAD + PARAMETERS).values(given)


def test_only_what_the_guest_gets_decides_the_layer(load, tmp_path):
    (tmp_path / "playbook.yml").write_text("[]")
    before = load(HEAD).layer()
    assert load(HEAD + PARAMETERS, code="").layer() == before
    (tmp_path / "files").mkdir()
    (tmp_path / "files/program.py").touch()
    assert load(HEAD).layer() != before


def test_code_imports_the_files_beside_it(load, tmp_path):
    (tmp_path / "other.py").write_text("def main(run): return run + 1")
    assert runner.plan(load(HEAD, "from .other import main")).code(1) == 2


@pytest.mark.parametrize(
    ("code", "cause"), [("", "must define main"), ("\n1 / 0", r"ZeroDivisionError.*line 2")]
)
def test_broken_code_is_refused_before_any_vm(load, code, cause):
    with pytest.raises(InputError, match=cause):
        runner.plan(load(HEAD, code))


def test_every_shipped_scenario_is_listed_and_loads():
    listed = json.loads(cli("scenario", "list", "--json").stdout)
    assert "sealed-storage" in cli("scenario", "list").stdout
    for row in listed:
        assert (
            runner.plan(definition.find(row["name"]), "instant").tpm_version
            == row["tpm_versions"][0]
        )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sealed-storag", "did you mean sealed-storage"),
        ("sealed-storage --profile infineon", "infineon"),
        ("sealed-storage --profile infineon-1.2 --tpm-version 2.0", "1.2"),
        ("sealed-storage --set bytes", "KEY=VALUE"),
        ("sealed-storage --scale 2", "name a profile"),
    ],
)
def test_a_bad_request_starts_nothing(arguments, cause):
    done = cli("scenario", "run", *arguments.split(), status=None)
    assert done.returncode == 2
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1

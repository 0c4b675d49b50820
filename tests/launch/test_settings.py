"""An option is declared once, and every way to ask for a TPM then has it."""

import json
from xml.etree import ElementTree

import pytest

from fixtures.cli import cli
from fixtures.studies import write_study
from swtpm_timing import testing
from swtpm_timing._support import paths
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import OPTIONS
from swtpm_timing.studies import definition
from swtpm_timing.virt import metadata

pytestmark = pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)


def another_value(option):
    if option.name == "pcr_banks":
        return "sha1"
    if option.choices:
        return next(one for one in option.choices if one != option.default)
    return not option.default if option.kind is bool else option.kind(7)


@pytest.mark.parametrize("command", ["run", "attach", "scenario run"])
def test_it_is_a_flag(option, command):
    shown = cli(*command.split(), "--help", in_process=True).stdout
    assert f"  --{option.name.replace('_', '-')} " in shown


def test_it_is_an_attribute_that_the_schema_lists(option):
    settings = Settings("instant").with_options({option.name: another_value(option)})
    assert set(metadata.element(settings).attrib) == {"profile", option.name}
    schema = ElementTree.parse(paths.DATA / "libvirt/timing.rng")
    assert schema.find(f"./*/{{*}}attribute[@name='{option.name}']") is not None


def test_it_is_a_key_of_a_study(option, tmp_path):
    value = another_value(option)
    study = definition.load(write_study(tmp_path, settings=f"{option.name} = {json.dumps(value)}"))
    first_timed = next(plan for plan in study.plans.values() if plan.profile)
    assert first_timed.settings.options.chosen == {
        "mode": "account",
        "persona": True,
        option.name: value,
    }


def test_it_is_a_keyword_of_the_marker(option, tmp_path):
    asked = {option.name: another_value(option)}
    assert testing.Request.of("infineon-slb9670", asked, tmp_path).settings.options.chosen == asked

import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.virsh import run
from swtpm_timing._support import paths
from swtpm_timing.errors import InputError
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import MAX_SEED, MODES, OPTIONS, Options
from swtpm_timing.virt import layout, metadata
from swtpm_timing.virt.host import installation

NS = 'xmlns:tpm="urn:swtpm-timing:2"'

REFUSED = [
    (f'<tpm:timing {NS} profil="a"/>', "unknown attribute 'profil' (did you mean profile?)"),
    (f'<tpm:timing {NS} PROFILE="a"/>', "did you mean profile?"),
    (f'<tpm:timing {NS} tpm:profile="a"/>', "unknown attribute"),
    (f"<tpm:timing {NS}/>", 'needs profile="NAME"'),
    (f'<tpm:timing {NS} profile=" "/>', 'needs profile="NAME"'),
    (f"<tpm:timing {NS}>a</tpm:timing>", "holds text"),
    (f'<tpm:timing {NS} profile="a" trace="/etc/passwd"/>', "trace must be yes or no"),
    (f'<tpm:timing {NS} profile="a" scale="-1"/>', "scale must be"),
    (f'<tpm:timing {NS} profile="a" scale="INF"/>', "scale must be"),
    (f'<tpm:timing {NS} profile="a" seed="1.5"/>', "seed must be a whole number"),
    (f'<tpm:timing {NS} profile="a" mode="slow"/>', "mode must be one of"),
    (f'<tpm:timing {NS} profile="a"><tpm:falt/></tpm:timing>', "unknown child <falt>"),
    (f'<tpm:timing {NS} profile="a"><seed/></tpm:timing>', "unknown child <seed>"),
    (f'<tpm:timings {NS} profile="a"/>', "unknown metadata element <timings>"),
    (f'<x:y xmlns:x="urn:x"><tpm:timing {NS} profile="a"/></x:y>', "inside another element"),
    ('<t:timing xmlns:t="urn:swtpm-timing:3" profile="a"/>', "'urn:swtpm-timing:3'"),
    ('<t:timing xmlns:t="urn:SWTPM_timing" profile="a"/>', "'urn:SWTPM_timing'"),
    ('<t:timing xmlns:t="urn:swtmp-timing:1" profile="a"/>', "'urn:swtmp-timing:1'"),
]


def parse(inside):
    return metadata.parse(ElementTree.fromstring(f"<domain><metadata>{inside}</metadata></domain>"))


def fits_schema(xml):
    schema = paths.DATA / "libvirt/timing.rng"
    checked = run("xmllint", "--noout", "--relaxng", schema, "-", input=xml)
    assert checked.returncode in (0, 3), checked.stderr
    return checked.returncode == 0


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.from_regex(r"""[a-z][a-z0-9.<>&"'-]*""", fullmatch=True),
    st.builds(
        Options,
        st.integers(0, MAX_SEED),
        st.floats(0, OPTIONS["scale"].most),
        st.sampled_from(MODES),
        st.sampled_from(OPTIONS["variance"].choices),
    ),
    st.booleans(),
)
def test_what_is_written_reads_back_and_fits_the_schema(profile, options, trace):
    xml = ElementTree.tostring(metadata.element(Settings(profile, options, trace)), "unicode")
    assert parse(xml) == Settings(profile, options, trace)
    assert fits_schema(xml)


@pytest.mark.parametrize(("yes", "no"), [("yes", "no"), ("on", "off"), (" True", "FALSE ")])
def test_trace_is_a_switch(yes, no):
    assert parse(f'<tpm:timing {NS} profile="a" trace="{yes}"/>').trace is True
    assert parse(f'<tpm:timing {NS} profile="a" trace="{no}"/>').trace is False


def reaches_python(tmp_path, xml):
    """Return whether the hook's own script takes this for ours."""
    installation.place(tmp_path, python=tmp_path / "gone")
    return run(layout.under(tmp_path, layout.HOOK), "vm", "start", input=xml).returncode != 0


@pytest.mark.parametrize(
    "namespace",
    [
        "urn:x",
        "https://example.org/xmlns/vtpm-timestamps/1",
        "urn:example:tmp:time-to-live",
        "urn:vtpm-timing:1",
        "urn:swtpm-tuning:1",
        "urn:swtpm-timing:dashboard:1",
        "https://example.org/swtpm-timing/1",
        metadata.NOTE_NAMESPACE,
    ],
)
def test_other_programs_metadata_is_not_ours(tmp_path, namespace):
    xml = f'<x:timing xmlns:x="{namespace}" profile="a">urn:swtpm-timing:1</x:timing>'
    assert parse(xml) is None
    assert not reaches_python(tmp_path, xml)


@pytest.mark.parametrize(
    "namespace",
    [
        *("urn:swtpm-timing:12", "urn:swtpm-timing", "swtpm-timing:1", "urn:swtpm-timing:1.0"),
        *("urn:swtpm:timing:1", "urn:swtpmtiming:1", "urn:swtpm-timming:1", "URN:swptm-timing:v1"),
    ],
)
def test_a_misspelt_or_newer_namespace_is_ours_and_refused(tmp_path, namespace):
    xml = f'<x:timing xmlns:x="{namespace}" profile="a"/>'
    with pytest.raises(InputError, match="reads only 'urn:swtpm-timing:2'"):
        parse(xml)
    assert reaches_python(tmp_path, xml)


@pytest.mark.parametrize(("xml", "cause"), REFUSED)
def test_parser_and_schema_refuse(xml, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        parse(xml)
    assert not fits_schema(xml)


def test_two_elements_are_refused():
    with pytest.raises(InputError, match="2 timing elements"):
        parse(f'<tpm:timing {NS} profile="a"/>' * 2)


@pytest.mark.parametrize(
    ("version", "attribute", "persona"),
    [
        *((1, "", False), (1, 'persona="yes"', True), (1, 'persona="no"', False)),
        *((2, "", None), (2, 'persona="yes"', True), (2, 'persona="no"', False)),
    ],
)
def test_the_version_decides_the_default_persona(version, attribute, persona):
    xml = f'<t:timing xmlns:t="urn:swtpm-timing:{version}" profile="a" {attribute}/>'
    assert parse(xml).options.persona is persona
    assert fits_schema(xml)
    again = parse(ElementTree.tostring(metadata.element(parse(xml)), "unicode"))
    assert again.options == parse(xml).options
    assert parse(xml).start == ("blank" if version == 1 else "chip")

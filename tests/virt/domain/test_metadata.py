import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.virsh import run
from swtpm_timing._support import paths
from swtpm_timing.errors import InputError
from swtpm_timing.options import MAX_SCALE, MAX_SEED, MODES, VARIANCES, Options
from swtpm_timing.virt.domain import metadata
from swtpm_timing.virt.domain.metadata import Settings

NS = 'xmlns:tpm="urn:swtpm-timing:1"'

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
    ('<t:timing xmlns:t="urn:swtpm-timing:2" profile="a"/>', "'urn:swtpm-timing:2'"),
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
        st.floats(0, MAX_SCALE),
        st.sampled_from(MODES),
        st.sampled_from(VARIANCES),
    ),
    st.booleans(),
)
def test_what_is_written_reads_back_and_fits_the_schema(profile, options, trace):
    xml = ElementTree.tostring(metadata.Settings(profile, options, trace).element(), "unicode")
    assert parse(xml) == Settings(profile, options, trace)
    assert fits_schema(xml)


@pytest.mark.parametrize(("yes", "no"), [("yes", "no"), ("on", "off"), (" True", "FALSE ")])
def test_trace_is_a_switch(yes, no):
    assert parse(f'<tpm:timing {NS} profile="a" trace="{yes}"/>').trace is True
    assert parse(f'<tpm:timing {NS} profile="a" trace="{no}"/>').trace is False


def test_other_programs_metadata_is_not_ours():
    assert parse('<x:timing xmlns:x="urn:x" profile="a">urn:swtpm-timing:1</x:timing>') is None


@pytest.mark.parametrize(("xml", "cause"), REFUSED)
def test_parser_and_schema_refuse(xml, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        parse(xml)
    assert not fits_schema(xml)


def test_two_elements_are_refused():
    with pytest.raises(InputError, match="2 timing elements"):
        parse(f'<tpm:timing {NS} profile="a"/>' * 2)

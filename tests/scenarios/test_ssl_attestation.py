from collections import Counter
from functools import cache

import pytest

from swtpm_timing import traces
from swtpm_timing.options import Options

pytestmark = pytest.mark.vm

SESSIONS, CLIENTS = 2, 3
REFUSALS = {
    "replay": "the quote is a replay",
    "relay": "the quote is bound to another TLS connection",
    "disguised-relay": "the quote is not fresh",
    "uncertified-aik": "the AIK certificate is not from the privacy CA",
    "changed-content": "PCR 23 differs from its known-good value",
}


@pytest.fixture(scope="module")
def browse(run_scenario, tmp_path_factory):
    """Gives a run's result and trace. Tests that ask for the same run share it."""

    @cache
    def run(profile, mode="delay"):
        folder = tmp_path_factory.mktemp("ssl")
        parameters = {"sessions": SESSIONS, "clients": CLIENTS}
        options = Options(seed=7, scale=0.2, mode=mode)
        result = run_scenario("ssl-attestation", profile, None, parameters, options, keep=folder)
        return result, list(traces.read(folder / "guest.trace.jsonl"))

    return run


@pytest.fixture(params=["infineon-1.2", "infineon-slb9670-7.85"], ids=["1.2", "2.0"])
def run(request, browse):
    return browse(request.param)


def commands(phase):
    return Counter({row.command.split("_", 1)[1]: row.count for row in phase.tpm.commands})


def test_each_attack_is_refused_for_its_own_reason(run):
    result, _ = run
    attacks = {phase.name: phase.refusal for phase in result.phases if phase.kind == "attack"}
    assert attacks == REFUSALS


def test_each_session_takes_one_quote_and_a_plain_one_none(run):
    result, _ = run
    assert not commands(result.phase("plain-sessions")) + commands(result.phase("plain-queue"))
    enrol = commands(result.phase("enrol"))
    assert enrol["ActivateIdentity"] + enrol["ActivateCredential"] == 1
    assert commands(result.phase("sessions"))["Quote"] == SESSIONS
    assert commands(result.phase("queue"))["Quote"] == SESSIONS * CLIENTS


def test_the_tpm_bounds_the_handshake_and_the_throughput(run):
    result, records = run
    quote_ms = min(one.charged_ms for one in records if one.command.endswith("_Quote"))
    assert result.metrics["attested_handshake_ms"] > quote_ms > 0
    assert 0 < result.metrics["attested_queue_sessions_per_s"] < 1000 / quote_ms


def test_the_pace_changes_no_command_and_no_charge(browse):
    runs = browse("infineon-1.2"), browse("infineon-1.2", "account")
    first, second = (
        [(one.command, one.rc, one.ops, one.charged_ms) for one in records] for _, records in runs
    )
    assert first == second
    assert runs[0][0].tpm.charged_ms == runs[1][0].tpm.charged_ms > 0

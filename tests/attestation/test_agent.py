import socket
import stat
import subprocess

import pytest

from swtpm_timing import attestation
from swtpm_timing.errors import Error, InputError, Refused

# What TrouSerS and the EK's policy add.
SESSIONS = {
    *("TPM_OIAP", "TPM_OSAP", "TPM_FlushSpecific", "TPM_GetCapability"),
    *("TPM2_StartAuthSession", "TPM2_PolicySecret"),
}
PROTOCOL = {
    "1.2": "MakeIdentity LoadKey2 NV_ReadValue NV_ReadValue ActivateIdentity PCR_Reset Extend "
    "Quote CreateWrapKey LoadKey2 CertifyKey UnBind",
    "2.0": "Create Load NV_ReadPublic NV_Read NV_Read ActivateCredential PCR_Reset PCR_Extend "
    "Quote PCR_Read Create Load Certify RSA_Decrypt",
}


def test_the_whole_protocol_sends_only_the_commands_that_it_needs(machine, enrolled):
    with machine.agent() as agent, machine.commands() as sent:
        certificate = enrolled.ca.enrol(agent).certificate
        agent.reset()
        value = attestation.pcr_value(machine.version, [agent.measure("/bin/sh")])
        enrolled.verifier.check_quote(agent.quote(b"1"), certificate, b"1", {23: value})
        key = agent.certify_key(agent.create_key(), b"2")
        recipient = enrolled.verifier.check_key(key, certificate, b"2")
        assert agent.decrypt(recipient.encrypt(b"\0secret\n")) == b"\0secret\n"
    names = [name.split("_", 1)[1] for name in sent if name not in SESSIONS]
    assert names == PROTOCOL[machine.version].split()


@pytest.mark.parametrize("pcrs", [[0], [10, 0, 10], [7, 16], range(24)])
def test_any_pcrs_can_be_quoted(agent, enrolled, pcrs):
    quote, wanted = agent.quote(b"", pcrs), dict.fromkeys(pcrs)
    values = enrolled.verifier.check_quote(quote, enrolled.identity.certificate, b"", wanted)
    assert sorted(values) == sorted(wanted)


def test_a_secret_can_stay_in_the_guest(agent, enrolled, tmp_path):
    agent.create_key()  # the next takes its place
    key = agent.certify_key(agent.create_key(), b"n")
    recipient = enrolled.verifier.check_key(key, enrolled.identity.certificate, b"n")
    path = tmp_path / "a key"
    path.write_text("anyone can read this")
    agent.decrypt_to(recipient.encrypt(bytes(range(190))), str(path))
    assert path.read_bytes() == bytes(range(190))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    other = enrolled.verifier.check_key(enrolled.key, enrolled.identity.certificate, enrolled.nonce)
    with pytest.raises(attestation.AgentFailed, match=r"Unbind|RSA_Decrypt"):
        agent.decrypt(other.encrypt(b"for another key"))
    with pytest.raises(InputError, match="encrypts 1 to"):
        recipient.encrypt(bytes(210))


def test_a_watched_file_is_measured_again_only_when_it_differs(machine, agent, tmp_path):
    def holds(*digests):
        return agent.quote(b"n").pcrs[23] == attestation.pcr_value(machine.version, digests)

    path = tmp_path / "page"
    path.write_text("good")
    agent.reset()
    good = agent.measure(str(path), watch=True)
    path.write_text("good")
    assert holds(good)
    path.write_text("wicked")
    wicked = attestation.digest(machine.version, b"wicked")
    assert holds(good, wicked)
    path.unlink()
    assert holds(good, wicked, bytes(len(good)))
    agent.reset()
    path.write_text("good")
    assert holds()


def test_the_socket_gives_quotes_and_nothing_else(machine, agent, enrolled):
    def ask(line):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(machine.tpm.folder / "agent"))
            client.sendall(line)
            client.shutdown(socket.SHUT_WR)
            return client.makefile("rb").read()

    with machine.commands() as sent:
        assert ask(b"reset 17\n") == b"failed the requests are: quote\n"
        for line in (b"quote\n", b"quote zz 17\n", b"quote 00 18\n", b"quote 00 \n", b"\xff\n"):
            assert ask(line).startswith(b"failed ")
        assert ask(b"") == ask(b"quote 00 17") == b""
    assert sent == []
    quote = attestation.Quote.parse(ask(b"quote 6e 17\r\n"))
    enrolled.verifier.check_quote(quote, enrolled.identity.certificate, b"n", {23: None})


def test_a_failed_request_is_named_and_the_agent_goes_on(machine):
    with machine.agent() as agent:
        with pytest.raises(attestation.AgentFailed, match="no AIK is loaded"):
            agent.quote(b"n")
        with pytest.raises(attestation.AgentFailed, match=r"No such file.*/no/such"):
            agent.measure("/no/such")
        with pytest.raises(attestation.AgentFailed, match=r"(?i)reset: 0x"):
            agent.reset(0)
        with pytest.raises(InputError, match="from 0 to 23"):
            agent.reset(24)
        agent.reset()


@pytest.mark.parametrize(
    ("guest", "kind", "message"),
    [
        ("echo no python >&2", Error, r"ended during start\s+no python"),
        ("exec sleep 600", Error, "did not answer start within"),
        ("exec cat /dev/zero", Refused, "more than 65536 bytes"),
        ("echo ok 00", Refused, "1 results, not 0"),
        (r"printf 'failed \033[2Jwiped\n'", attestation.AgentFailed, r"failed: \[2Jwiped"),
    ],
)
def test_a_broken_agent_cannot_hang_or_flood_the_host(guest, kind, message):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["sh", "-c", guest], **pipes) as process:
        try:
            with pytest.raises(kind, match=message):
                attestation.Agent(process, "2.0", 0.1 if "sleep" in guest else 60)
        finally:
            process.kill()

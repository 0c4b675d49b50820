"""Agents on this host, each with a swtpm of its own that has an EK certificate."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

import pytest

from swtpm_timing import attestation, profiles
from swtpm_timing.attestation import agent as agent_module
from swtpm_timing.attestation.structures import CertifiedKey, Identity, IdentityRequest, Quote
from swtpm_timing.tpm import swtpm


@dataclass
class Machine:
    version: str
    tpm: swtpm.Swtpm
    ek_issuer: Path
    environment: dict

    @contextmanager
    def agent(self, *arguments):
        program = self.tpm.folder / "agent.pyz"
        program.write_bytes(agent_module.program())
        command = [sys.executable, "-IS", program, self.version, *arguments]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, env=self.environment, **pipes) as process:
            agent = attestation.Agent(process, self.version, 120)
            yield agent
            agent.close()

    @contextmanager
    def commands(self):
        """Gives a list that gets the names of the commands that the body sent."""
        names, before = [], len(self.tpm.records())
        yield names
        names += [record.command for record in self.tpm.records()[before:]]


def manufacture(version, folder):
    """Make a TPM's state as libvirt does, with an authority of its own."""
    (folder / "state").mkdir()
    (folder / "localca.conf").write_text(
        f"statedir = {folder}\nsigningkey = {folder}/signkey.pem\n"
        f"issuercert = {folder}/issuercert.pem\ncertserial = {folder}/certserial\n"
    )
    (folder / "setup.conf").write_text(
        f"create_certs_tool = {shutil.which('swtpm_localca')}\n"
        f"create_certs_tool_config = {folder}/localca.conf\n"
        f"create_certs_tool_options = {folder}/options\n"
    )
    (folder / "options").write_text(
        "--platform-manufacturer test\n--platform-version 1\n--platform-model test\n"
    )
    command = ["swtpm_setup", "--tpmstate", folder / "state", "--config", folder / "setup.conf"]
    command += ["--createek", "--create-ek-cert", "--lock-nvram"]
    subprocess.run(command + ["--tpm2"] * (version == "2.0"), check=True, capture_output=True)


@contextmanager
def tcsd(tpm):
    """Run TrouSerS's daemon on a swtpm. It reaches one by TCP only, so a thread relays."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        Thread(target=relay, args=(listener, tpm), daemon=True).start()
        settings = folder / "tcsd.conf"
        settings.write_text(f"port = {port}\nsystem_ps_file = {folder}/keys\ndisable_ipv6 = 1\n")
        settings.chmod(0o640)
        shutil.chown(settings, "root", "tss")
        shutil.chown(folder, "tss", "tss")
        environment = os.environ | {
            "TCSD_TCP_DEVICE_HOSTNAME": "127.0.0.1",
            "TCSD_TCP_DEVICE_PORT": str(listener.getsockname()[1]),
            "TSS_TCSD_PORT": str(port),
            "TSS_USER_PS_FILE": f"{folder}/user-keys",
        }
        daemon = subprocess.Popen(["/usr/sbin/tcsd", "-e", "-f", "-c", settings], env=environment)
        stack.callback(daemon.wait)
        stack.callback(daemon.kill)
        while daemon.poll() is None:
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.02)
        subprocess.run(["/usr/sbin/tpm_takeownership", "-y", "-z"], env=environment, check=True)
        yield environment


def relay(listener, tpm):
    with suppress(OSError):
        while True:
            with listener.accept()[0] as client:
                while command := client.recv(4096):
                    client.sendall(tpm.connection.transmit(command))


# tcsd insists on starting as root.
@pytest.fixture(scope="package", params=[pytest.param("1.2", marks=pytest.mark.vm), "2.0"])
def machine(request, tmp_path_factory):
    version, folder = request.param, tmp_path_factory.mktemp("tpm")
    manufacture(version, folder)
    with ExitStack() as stack:
        started = swtpm.started(version, profiles.find("instant"), state=folder / "state")
        tpm = stack.enter_context(started)
        if version == "1.2":
            environment = stack.enter_context(tcsd(tpm))
        else:
            tpm.connection.close()
            environment = os.environ | {"TPM2TOOLS_TCTI": f"swtpm:path={tpm.data_socket}"}
        yield Machine(version, tpm, folder / "issuercert.pem", environment)


@dataclass
class Enrolled:
    """What an honest machine gave, for the checks to be tried on."""

    ca: attestation.PrivacyCa
    verifier: attestation.Verifier
    request: IdentityRequest
    identity: Identity
    nonce: bytes
    known_good: dict
    quote: Quote
    key: CertifiedKey


@pytest.fixture(scope="package")
def enrolled(machine):
    ca, nonce = attestation.PrivacyCa([machine.ek_issuer]), b"a nonce"
    with machine.agent() as agent:
        request, blob = agent.create_identity()
        identity = Identity(ca.certify(request, agent.activate, "alice"), blob)
        agent.reset()
        agent.measure(__file__)
        quote, key = agent.quote(nonce, [16, 23]), agent.certify_key(agent.create_key(), nonce)
    measured = attestation.digest(machine.version, Path(__file__).read_bytes())
    known_good = {23: attestation.pcr_value(machine.version, [measured])}
    verifier = attestation.Verifier(machine.version, ca.certificate)
    return Enrolled(ca, verifier, request, identity, nonce, known_good, quote, key)


@pytest.fixture
def agent(machine, enrolled):
    with machine.agent(machine.tpm.folder / "agent") as running:
        running.load_identity(enrolled.identity)
        yield running

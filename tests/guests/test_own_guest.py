"""The playbooks, applied over ssh to a bare Debian VM, and the scenarios' code run against it."""

import os
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fixtures.own_guest import ansible_playbook, booted, changes
from swtpm_timing import attestation
from swtpm_timing.errors import Refused
from swtpm_timing.guests import domain, machines
from swtpm_timing.scenarios import definition, runner
from swtpm_timing.scenarios.run import Run

pytestmark = [pytest.mark.vm, pytest.mark.own_guest]

# trusted-boot comes last, since it lists the files that the others add.
SCENARIOS = ["sealed-storage", "luks-unlock", "pcr-race", "ssl-attestation", "voip", "trusted-boot"]
PLAYBOOKS = ["ansible/guest.yml", *(f"scenarios/{name}/playbook.yml" for name in SCENARIOS)]
NGINX = "scenarios/ssl-attestation/playbook.yml"
LOADER = "/boot/measured/grubx64.efi"

# What decides how the guest boots, who gets in, and who owns its TPM.
CARED_FOR = """
head -c 1M /dev/vda | sha256sum
find /boot /etc/default/grub* /etc/ssh /etc/sudoers.d /etc/ima /etc/modules-load.d /etc/fstab \
    -type f ! -path '/boot/measured/*' -exec sha256sum {} + | sort
"""


@pytest.fixture(scope="module")
def links():
    return domain.links(["alice", "bob", "server"])


@pytest.fixture(scope="module")
def bare(lab, links, tmp_path_factory):
    with booted(lab, tmp_path_factory.mktemp("bare"), "2.0", link=links["alice"]) as guest:
        yield guest


@pytest.fixture(scope="module")
def provisioned(bare, tmp_path_factory):
    """Applies every playbook twice. Keeps what the guest was like before any test used it."""
    before = bare.run(CARED_FOR)
    counts = [changes(bare, *PLAYBOOKS) for _ in range(2)]
    bare.run("sync")
    return SimpleNamespace(
        guest=bare,
        counts=counts,
        cared_for=(before, bare.run(CARED_FOR)),
        sockets=bare.run("ss --no-header --listening --tcp --udp --numeric --processes"),
        disk=shutil.copy(bare.folder / domain.DISK, tmp_path_factory.mktemp("provisioned")),
        loader=bare.read(LOADER),
    )


@pytest.fixture(scope="module")
def measured(lab, provisioned, tmp_path_factory):
    """A copy of the provisioned guest that has a TPM 1.2, and boots through the role's loader."""
    folder = tmp_path_factory.mktemp("measured")
    with booted(lab, folder, "1.2", provisioned.disk, provisioned.loader) as guest:
        yield guest


def run_on(guests, name, **parameters):
    """Run a scenario's own code, which raises unless all works and each attack is refused."""
    role, own = next(iter(guests.items()))
    version = own.hardware.tpm_version
    plan = runner.plan(definition.find(name), None, version, parameters)
    own.run("rm -rf /root/*")
    own.run(f"set -e; export TPM_VERSION={version}\n{plan.scenario.guests[role].prepare}")
    run = Run(guests, version, plan.parameters, print)
    plan.code(run)
    assert any(span.refusal for span in run.spans)


def test_a_second_run_changes_nothing(provisioned):
    first, second = provisioned.counts
    assert first > len(PLAYBOOKS)
    assert second == 0


def test_the_guest_is_as_it_was_but_for_what_was_asked(provisioned):
    before, after = provisioned.cared_for
    assert "grub.cfg" in before
    assert after == before
    assert "nginx" in provisioned.sockets
    assert "kamailio" not in provisioned.sockets
    assert "tcsd" not in provisioned.sockets


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("sealed-storage", {"bytes": 16}),
        ("ssl-attestation", {"sessions": 1, "clients": 2}),
        ("luks-unlock", {}),
        ("pcr-race", {"rounds": 1, "extends_per_second": 0.5}),
    ],
)
def test_a_scenario_runs_on_it(provisioned, name, parameters):
    run_on({"guest": provisioned.guest}, name, **parameters)


def test_it_makes_a_call(provisioned, lab, links):
    alice, link = provisioned.guest, links["alice"]
    alice.run(" && ".join(["ip link set ens17 name eth1", *link.guest_commands()]))
    alice.address = link.address
    states = runner.prepare(lab, definition.find("voip"), "2.0", print)
    with (
        machines.restored(lab, states["bob"], link=links["bob"]) as bob,
        machines.restored(lab, states["server"], link=links["server"]) as server,
    ):
        run_on({"alice": alice, "bob": bob, "server": server}, "voip", seconds=1)


def test_nginx_and_kamailio_are_left_working(provisioned):
    guest = provisioned.guest
    status, output = ansible_playbook(guest, NGINX, attested_nginx_port=22)
    assert status and "Port 22 is taken by sshd" in output

    guest.run("sed -i '/modules-enabled/d' /etc/nginx/nginx.conf")
    status, output = ansible_playbook(guest, NGINX)
    assert status and "The site was not added" in output and "content_by_lua_block" in output
    guest.run("systemctl restart nginx")

    guest.run("systemctl unmask kamailio && systemctl enable --now kamailio")
    assert changes(guest, "scenarios/voip/playbook.yml") == 0
    guest.run("systemctl is-enabled kamailio && systemctl is-active kamailio")


def test_its_measured_boot_replays_to_a_quote(measured):
    assert measured.run("systemctl is-active tcsd; cat /sys/class/tpm/tpm0/owned") == "active\n0\n"
    measured.run("tpm_takeownership -y -z")
    scenario = sys.modules[runner.plan(definition.find("trusted-boot")).code.__module__]
    image = SimpleNamespace(folder=measured.hardware.image.folder, read=measured.read)
    good = scenario.known_good.of(replace(measured.hardware, image=image, boot_loader=LOADER))
    authority = attestation.PrivacyCa([measured.ek_issuer])
    verifier = attestation.Verifier("1.2", authority.certificate)
    with attestation.start(measured) as agent:
        appraiser = scenario.Appraiser(verifier, authority.enrol(agent).certificate, good)

        def appraise():
            nonce = os.urandom(32)
            quote = agent.quote(nonce, appraiser.pcrs)
            return appraiser.check(scenario.collect(measured, quote), nonce)

        assert appraise()[1] > 60
        measured.run("echo >>/usr/bin/tac; tac </dev/null")
        with pytest.raises(Refused, match=r"good: changed /usr/bin/tac$"):
            appraise()

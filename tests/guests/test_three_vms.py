import socket

import pytest

from swtpm_timing.guests.ssh import CommandFailed
from swtpm_timing.virt import metadata, status
from swtpm_timing.virt.connection import connect
from tools.bench import three_vms

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def guests(lab):
    with three_vms.running(lab) as started:
        yield started


def test_each_guest_waits_for_its_own_chip(lab, guests):
    timed = three_vms.seal_and_unseal(guests, pieces=2)

    for command in three_vms.ORDINALS:
        charged = {
            name: [record.charged_ms for record in three_vms.traced(guests[name], command)]
            for name in ("infineon", "atmel")
        }
        assert abs(charged["infineon"][0] - charged["atmel"][0]) > 20
        for name, charges in charged.items():
            assert len(charges) == 2
            for inside_ms, charged_ms in zip(timed[name][command], charges, strict=True):
                # The guest calibrated its clock itself, to well within a percent.
                assert inside_ms >= 0.99 * charged_ms - metadata.BUS_MS["qemu"] > 50
        assert len(timed["stock"][command]) == 2
    with connect(lab.uri) as connection:
        for name, profile in three_vms.PROFILES.items():
            counters = status.of(connection.lookupByName(guests[name].hardware.name)).counters
            assert (counters and counters.profile) == profile


def test_guests_reach_each_other_by_name(guests):
    greet = "bash -c 'head -1 </dev/tcp/{}/22'"
    assert "SSH-2.0" in guests["stock"].run(greet.format("infineon"))
    assert "SSH-2.0" in guests["stock"].run(greet.format("atmel"))


def test_the_host_reaches_a_guests_port(guests):
    serve = (
        "import socket; server = socket.create_server(('', 7)); print(flush=True); "
        "server.accept()[0].sendall(b'hello')"
    )
    with guests["stock"].spawn(f'python3 -c "{serve}"') as server:
        server.stdout.readline()
        with socket.create_connection(("127.0.0.1", guests["stock"].port(7)), 60) as client:
            assert client.recv(5) == b"hello"


def test_a_guest_cannot_reach_a_server_on_the_host(guests):
    assert "default" not in guests["stock"].run("ip route")
    with socket.create_server(("127.0.0.1", 0)) as server:
        # Unless it is restricted, QEMU's network gives the host's 127.0.0.1 this address.
        connect = f"timeout 20 bash -c ': </dev/tcp/10.0.2.2/{server.getsockname()[1]}'"
        with pytest.raises(CommandFailed):
            guests["stock"].run(connect)

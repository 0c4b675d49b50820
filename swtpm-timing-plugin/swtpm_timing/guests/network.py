"""A guest's two network cards. Neither has a route out.

eth0 only takes connections that the host forwards to it. eth1 is on a link between the guests of
one run: a hub in the first guest's QEMU, with a wire (two UDP ports on 127.0.0.1) to each other.
"""

import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

HOST_NETDEV = "host"


@dataclass(frozen=True)
class Link:
    """One guest's end of the link. The default is a link to nobody."""

    address: str | None = None
    addresses: Mapping[str, str] = field(default_factory=dict)  # of all guests, by name
    wires: Sequence[tuple[int, int]] = ()  # our port, their port
    has_card: bool = True  # A boot may wait for an address on every card, and eth1 gets none.

    def qemu_arguments(self) -> list[str]:
        arguments = [
            *("-netdev", f"user,id={HOST_NETDEV},restrict=on,ipv6=off"),
            *("-device", f"virtio-net-pci,netdev={HOST_NETDEV},addr=0x10,romfile="),
        ]
        if self.has_card:
            arguments += ["-netdev", "hubport,id=link,hubid=0"]
            arguments += ["-device", "virtio-net-pci,netdev=link,addr=0x11,romfile="]
        for ours, theirs in self.wires:
            ends = f"localaddr=127.0.0.1:{ours},udp=127.0.0.1:{theirs}"
            arguments += ["-netdev", f"socket,id=wire{ours},{ends}"]
            arguments += ["-netdev", f"hubport,id=port{ours},hubid=0,netdev=wire{ours}"]
        return arguments

    def guest_commands(self) -> list[str]:
        if self.address is None:
            return []
        mac = "52:54:" + socket.inet_aton(self.address).hex(":")
        return [
            f"ip link set eth1 address {mac} up",
            f"ip address add {self.address}/24 dev eth1",
            *(f"echo {address} {name} >>/etc/hosts" for name, address in self.addresses.items()),
        ]


def links(names: Sequence[str]) -> dict[str, Link]:
    """Join guests. The first is 10.0.3.1, the second 10.0.3.2, and each knows all by name."""
    if len(names) == 1:
        return {names[0]: Link()}
    addresses = {name: f"10.0.3.{number}" for number, name in enumerate(names, 1)}
    ports = _free_udp_ports(2 * len(names[1:]))
    from_hub = list(zip(ports[::2], ports[1::2], strict=True))
    wires = [from_hub, *([(theirs, ours)] for ours, theirs in from_hub)]
    return {
        name: Link(addresses[name], addresses, own) for name, own in zip(names, wires, strict=True)
    }


def _free_udp_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(count)]
        for one in held:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in held]

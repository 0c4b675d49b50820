# These need a newer stack. `./run chroot sid` runs them.
collect_ignore = ["sid"]

pytest_plugins = [
    "fixtures.guests",
    "fixtures.lab",
    "fixtures.tpms",
    "fixtures.virsh",
]

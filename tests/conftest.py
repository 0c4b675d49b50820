pytest_plugins = [
    "fixtures.guests",
    "fixtures.lab",
    "fixtures.tpms",
    "fixtures.virsh",
]

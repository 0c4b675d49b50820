pytest_plugins = ["fixtures.lab", "fixtures.virsh"]

from collections import Counter

# These need a newer stack. `./run chroot sid` runs them.
collect_ignore = ["sid"]

pytest_plugins = [
    "fixtures.guests",
    "fixtures.lab",
    "fixtures.programs",
    "fixtures.tpms",
    "fixtures.virsh",
]

# These take minutes for two tests each. Started last, they would leave the other workers idle.
LONGEST = ("test_voip.py", "test_trusted_boot.py")


def pytest_collection_modifyitems(items):
    """Order the files for the workers: the longest, then from the most tests to the fewest."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in LONGEST, -counts[item.path], item.path))

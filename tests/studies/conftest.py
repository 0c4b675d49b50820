import sys

import pytest

from fixtures.studies import CHIP, OTHER_CHIP, replace_vms, write_study
from swtpm_timing import profiles
from swtpm_timing._support.messages import quiet
from swtpm_timing.studies import definition, execution, store


@pytest.fixture
def without_vms(monkeypatch):
    replace_vms(monkeypatch)
    # Loading every chip takes seconds.
    monkeypatch.setattr(profiles, "names", lambda: [CHIP, OTHER_CHIP, "infineon-1.2", "instant"])
    # A scenario that a test rewrites within a second must not come from Python's cache.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture
def results_of(without_vms, tmp_path_factory):
    """Runs a study made by `write_study`, without a report, and returns its folder of results."""

    def run(*arguments, **named):
        folder = tmp_path_factory.mktemp("study")
        loaded = definition.load(write_study(folder, *arguments, **named))
        with store.opened(folder / "results", loaded.manifest) as results:
            execution.run(loaded, results, quiet)
        return folder / "results"

    return run

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from swtpm_timing._support.messages import quiet
from swtpm_timing.guests import cache


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache/entries"


def fill(folder):
    (folder / "file").write_text("made")


def never(_folder):
    pytest.fail("made twice")


def test_an_entry_is_made_again_only_when_its_recipe_changes(tmp_path):
    recipe = tmp_path / "recipe"
    recipe.mkdir()
    (recipe / "packages").write_text("a")
    first = cache.entry("thing", cache.contents(recipe), fill, quiet)
    os.utime(recipe / "packages", (0, 0))
    assert cache.entry("thing", cache.contents(recipe), never, quiet) == first
    (recipe / "packages").write_text("b")
    assert cache.entry("thing", cache.contents(recipe), fill, quiet) != first


def test_an_interrupted_entry_leaves_nothing(entries):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.entry("thing", [], interrupted, quiet)
    assert [path.suffix for path in entries.iterdir()] == [".lock"]
    assert [path.name for path in cache.entry("thing", [], fill, quiet).iterdir()] == ["file"]


def test_a_second_builder_waits_for_the_first():
    building, waiting = threading.Event(), threading.Event()

    def slowly(folder):
        building.set()
        assert waiting.wait(60)
        fill(folder)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(cache.entry, "thing", [], slowly, quiet)
        assert building.wait(60)
        second = cache.entry("thing", [], never, lambda _message: waiting.set())
        assert (second / "file").read_text() == "made"
        assert first.result() == second


def test_only_entries_long_unused_are_dropped():
    old, used = (cache.entry(name, [], fill, quiet) for name in ("old", "used"))
    for path in (old, used):
        os.utime(path, (0, 0))
    cache.entry("used", [], never, quiet)
    cache.entry("new", [], fill, quiet)
    assert (old.exists(), used.exists()) == (False, True)

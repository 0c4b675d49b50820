"""`./run profiles`."""

import shutil
import subprocess
import sys

from swtpm_timing import profiles
from swtpm_timing.launch import compiler
from swtpm_timing.measuring.fitting.library import Library
from swtpm_timing.options import Options
from tools.chroots.tree import SOURCE

PROFILES = SOURCE / "profiles"


def regenerate(folder):
    command = [sys.executable, "-m", "tools.shipped_profiles", "regenerate", folder]
    return subprocess.run(command, cwd=SOURCE, capture_output=True, text=True, check=False)


def test_the_shipped_profiles_are_what_regenerate_makes(tmp_path):
    shutil.copytree(PROFILES / "measurements", tmp_path / "measurements")
    done = regenerate(tmp_path)
    assert done.returncode == 0, done.stderr
    works = [
        [line for line in path.read_text().splitlines() if "ecdaa" not in line]
        for path in (folder / "measurements/work.jsonl" for folder in (tmp_path, PROFILES))
    ]  # one ECDAA signature in 256 is a byte shorter
    assert works[0] == works[1]
    library = Library.shipped()
    names = {name for chip in library.chips.values() for name in (chip.name, *chip.aliases)}
    assert {path.stem for path in tmp_path.glob("*.toml")} >= names
    for name in names:
        both = anew, shipped = [profiles.load(one / f"{name}.toml") for one in (tmp_path, PROFILES)]
        assert (anew.labels, anew.persona) == (shipped.labels, shipped.persona)
        pricers = [compiler.pricer(one, Options(variance="mean")) for one in both]
        for work in library.work.values() if name in library.chips else ():
            new, old = (pricer.charge(work) for pricer in pricers)
            assert abs(new.time_ms - old.time_ms) <= 0.005 * old.time_ms, (name, work)


def test_regenerate_needs_a_clone(tmp_path):
    done = regenerate(tmp_path)
    assert done.returncode == 2
    assert "chips.toml is missing" in done.stderr


def test_no_file_of_measurements_is_taken_for_a_profile():
    assert not {path.stem for path in PROFILES.glob("measurements/*.*")} & set(profiles.names())

"""Lets a lab's VMs use a profile that is a file, though a domain's XML takes only names."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swtpm_timing.profiles import store, toml_writer
from swtpm_timing.profiles.model import Profile


@contextmanager
def installed(profile: Profile, root: Path) -> Iterator[str]:
    """Yield a name under which the hook in the tree at `root` finds this very profile."""
    if store.is_installed(profile):
        yield profile.name
        return
    name = re.sub(r"[^A-Za-z0-9._+-]+", "-", profile.name)[:100].strip("._+-") or "profile"
    path = root / store.TEMPORARY.relative_to("/") / f"{name}.toml"
    toml_writer.write_whole(profile, path)
    try:
        yield name
    finally:
        path.unlink()
        shutil.rmtree(toml_writer.ancestors_folder(path), ignore_errors=True)

"""Figures from papers, as kept in the `measurements` folder."""

import tomllib
from typing import Any

from swtpm_timing._support import paths


def figures(paper: str) -> dict[str, Any]:
    return tomllib.loads((paths.DATA / "measurements" / f"{paper}.toml").read_text("utf-8"))

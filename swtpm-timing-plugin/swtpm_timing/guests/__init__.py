"""Guests: their images, and VMs that are booted once and restored afterwards."""

from collections.abc import Callable

# Is told of each step that takes long.
Progress = Callable[[str], None]


def quiet(_message: str) -> None:
    """The `Progress` that shows nothing."""

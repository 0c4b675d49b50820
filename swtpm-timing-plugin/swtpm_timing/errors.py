"""The package's exceptions. Each carries one message that names the cause and the fix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Error(Exception):
    """Something failed, or a check did not hold."""

    exit_status = 1


class InputError(Error):
    """What the user typed or handed in cannot be used."""

    exit_status = 2


class Refused(Error):
    """A verifier checked what another party sent, and does not accept it."""


@contextmanager
def blamed(place: object) -> Iterator[None]:
    """Put a file, or a place in one, before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " (did you mean X?)" for the known word nearest to a misspelt one, if any is near."""
    from difflib import get_close_matches  # slow to import, and the hook needs this module

    nearest = get_close_matches(word, list(known), n=1)
    return f" (did you mean {nearest[0]}?)" if nearest else ""

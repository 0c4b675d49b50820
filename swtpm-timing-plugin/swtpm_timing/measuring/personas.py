"""What runs of tpm2-algtest show of a chip's abilities."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from swtpm_timing.profiles import abilities
from swtpm_timing.profiles.persona import Persona

TRIED = ("rsa1024", "rsa2048", "aes128", "aes192", "aes256")
"""The key sizes that every version of the tool tries."""


def key_sizes(
    made: Collection[str], tried: Iterable[str], values: Mapping[str, int]
) -> dict[str, bool]:
    """Return which key sizes a chip has, from the keys that it made.

    The tool leaves out a size that TPM2_TestParms refuses. But some chips make no symmetric key at
    all, so a size counts as lacking only if the chip made another of the same algorithm.
    """
    algorithms = set(map(abilities.algorithm_of, made))
    known = {name: False for name in tried if abilities.algorithm_of(name) in algorithms}
    known |= dict.fromkeys(made, True)
    # The cipher that protects saved contexts is one that the chip has.
    own = f"aes{values.get('context_sym_size')}"
    if values.get("context_sym") == abilities.named("algorithms")["aes"] and own in TRIED:
        known.setdefault(own, True)
    return known


def agreed(runs: Sequence[Persona]) -> Persona:
    """Combine runs of one firmware. What they differ on is unknown, unless most of them lack it."""

    def answer(kind: str, name: str) -> bool | None:
        answers = [run.has(kind, name) for run in runs]
        if answers.count(False) > answers.count(True):
            return False
        return True if True in answers and False not in answers else None

    lists = {}
    for kind in abilities.KINDS:
        if each := [run.lists[kind] for run in runs if kind in run.lists]:
            mentioned = {name for one in each for name in one.known}
            names = sorted(mentioned, key=partial(abilities.number_of, kind))
            lists[kind] = replace(each[0], known={name: answer(kind, name) for name in names})
    return replace(runs[0], lists=lists)

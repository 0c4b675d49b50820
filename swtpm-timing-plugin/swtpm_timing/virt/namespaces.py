"""Which metadata is ours. Any other belongs to another program, and is never read or removed."""

import re
from xml.etree.ElementTree import Element

NAMESPACE = "urn:swtpm-timing:2"
VERSION_1 = "urn:swtpm-timing:1"  # the same, except that the persona is off by default
KNOWN = (NAMESPACE, VERSION_1)
PREFIX = "tpm"


def _with_one_typo(word: str) -> str:
    """Return a pattern for the word with one character added, dropped, changed or swapped."""
    spellings = [f'{word}[^"]']
    for i in range(len(word)):
        before, here, after = word[:i], word[i], word[i + 1 :]
        spellings += [f'{before}[^"]{here}{after}', f'{before}[^"]?{after}']
        if after:
            spellings.append(f"{before}{after[0]}{here}{after[1:]}")
    return "|".join(spellings)


PATTERN = f" *(urn:)?({_with_one_typo('swtpm-timing')})([:/]v?[0-9.]*)?/? *"
"""Our namespace in any version, or a misspelling of it. Case is ignored. The hook greps for it."""


def of(node: Element) -> str:
    return node.tag.rpartition("}")[0].removeprefix("{")


def our_elements(domain: Element) -> list[Element]:
    """Return the elements in a domain's metadata that are meant for us, valid or not."""
    return [node for node in domain.iterfind("metadata//*") if _is_ours(of(node))]


def _is_ours(namespace: str) -> bool:
    # Compiling the pattern takes some milliseconds, which a VM's start is spared if it can be.
    return namespace in KNOWN or bool(re.fullmatch(PATTERN, namespace, re.IGNORECASE))

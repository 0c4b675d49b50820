"""The `<tpm:timing>` element of a domain's XML, which asks for a profile."""

import dataclasses
import re
from dataclasses import dataclass, field
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from swtpm_timing import profiles
from swtpm_timing.errors import InputError, suggestion
from swtpm_timing.options import Options

NAMESPACE = "urn:swtpm-timing:1"
PREFIX = "tpm"
# Namespaces that are meant for us, though perhaps mistyped or newer. The hook greps for this too.
NAMESPACES_PATTERN = "(tpm|tmp).?tim"

_TAG = f"{{{NAMESPACE}}}timing"
_ATTRIBUTES = ("profile", *(option.name for option in dataclasses.fields(Options)), "trace")
_SWITCH = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}

ElementTree.register_namespace(PREFIX, NAMESPACE)


@dataclass(frozen=True)
class Settings:
    """What the element says. `profile` is a name, never a path: the hook runs as root."""

    profile: str
    options: Options = field(default_factory=Options)
    trace: bool = False


def element(profile: str, options: Options, trace: bool) -> Element:
    """Return the element for a domain's `<metadata>`, without the attributes that are default."""
    attributes = {"profile": profile}
    for name, value in dataclasses.asdict(options).items():
        if value != getattr(Options, name):
            attributes[name] = str(value)
    if trace:
        attributes["trace"] = "yes"
    return Element(_TAG, attributes)


def candidates(domain: Element) -> list[Element]:
    """Return the elements in a domain's metadata that are meant for us, valid or not."""
    return [
        node
        for node in domain.iterfind("metadata//*")
        if re.search(NAMESPACES_PATTERN, namespace_of(node), re.IGNORECASE)
    ]


def namespace_of(node: Element) -> str:
    return node.tag.rpartition("}")[0].removeprefix("{")


def parse(domain: Element) -> Settings | None:
    """Return what a domain asks for, or None. Whatever is not fully understood is refused."""
    found = candidates(domain)
    if not found:
        return None
    timing = found[0]
    for node in found:
        if namespace_of(node) != NAMESPACE:
            raise InputError(
                f"the metadata is in the namespace {namespace_of(node)!r}, but this release reads "
                f"only {NAMESPACE!r}: correct it, or upgrade swtpm-timing"
            )
    if timing.tag != _TAG:
        raise InputError(f"unknown metadata element <{_name(timing)}>: it must be <timing>")
    if timing not in domain.findall("metadata/*"):
        raise InputError("<timing> is inside another element: put it directly in <metadata>")
    if len(timing):
        raise InputError(f"<timing> has the unknown child <{_name(timing[0])}>: remove it")
    if (timing.text or "").strip():
        raise InputError('<timing> holds text: give settings as attributes, as in profile="NAME"')
    if len(found) > 1:
        raise InputError(f"the metadata has {len(found)} timing elements: keep one")
    return _settings(timing.attrib)


def profile_for(domain: Element, name: str) -> profiles.Profile:
    """Return the named profile, if this domain has a TPM that it can time."""
    backend = domain.find("devices/tpm/backend[@type='emulator']")
    profile = profiles.find(name)
    if backend is None:
        version = profile.tpm_version or "2.0"
        raise InputError(
            f"the VM has no emulated TPM for the profile {name} to time: add "
            f"<tpm><backend type='emulator' version='{version}'/></tpm> to its devices"
        )
    profile.require_version(backend.get("version", "2.0"))
    return profile


def _settings(attributes: dict[str, str]) -> Settings:
    for name in attributes:
        if name not in _ATTRIBUTES:
            hint = suggestion(name.lower(), _ATTRIBUTES) or f" (it takes {', '.join(_ATTRIBUTES)})"
            raise InputError(f"<timing> has the unknown attribute {name!r}{hint}")
    texts = {name: text.strip() for name, text in attributes.items()}
    profile = texts.pop("profile", "")
    if not profile:
        raise InputError('<timing> needs profile="NAME": see `swtpm-timing profiles list`')
    trace = texts.pop("trace", "no")
    if trace.lower() not in _SWITCH:
        raise InputError(
            f"trace must be yes or no, not {trace!r}: `swtpm-timing status` shows where it goes"
        )
    options = Options.parse({name: text.lower() for name, text in texts.items()})
    return Settings(profile, options, _SWITCH[trace.lower()])


def _name(node: Element) -> str:
    return node.tag.rpartition("}")[2]

"""The `<tpm:timing>` element of a domain's XML, which asks for a profile."""

import dataclasses
from dataclasses import dataclass, field
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from swtpm_timing import profiles
from swtpm_timing._support.accounts import Account
from swtpm_timing.errors import InputError, suggestion
from swtpm_timing.faults import Fault
from swtpm_timing.options import Options, typed
from swtpm_timing.plugin import compiler, extension_files
from swtpm_timing.virt.domain import namespaces
from swtpm_timing.virt.domain.namespaces import NAMESPACE, PREFIX

_TAG = f"{{{NAMESPACE}}}timing"
_FAULT_TAG = f"{{{NAMESPACE}}}fault"
_EXTENSION_TAG = f"{{{NAMESPACE}}}extension"
_OPTIONS = tuple(option.name for option in dataclasses.fields(Options))
_NUMBERS = {"bus_ms": float, "trace_mib": int}
_ATTRIBUTES = ("profile", *_OPTIONS, "trace", *_NUMBERS)
_MAX_BUS_MS = 1000
_MAX_TRACE_MIB = 1 << 30
_SWITCH = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}

ElementTree.register_namespace(PREFIX, NAMESPACE)


@dataclass(frozen=True)
class Settings:
    """What the element says. `profile` is a name, never a path: the hook runs as root."""

    profile: str
    options: Options = field(default_factory=Options)
    trace: bool = False
    faults: tuple[Fault, ...] = ()
    bus_ms: float | None = None
    trace_mib: int = compiler.TRACE_MIB
    extensions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= (self.bus_ms or 0) <= _MAX_BUS_MS:
            raise InputError(f"bus_ms must be from 0 to {_MAX_BUS_MS}, not {self.bus_ms}")
        if not 1 <= self.trace_mib <= _MAX_TRACE_MIB:
            raise InputError(f"trace_mib must be from 1 to {_MAX_TRACE_MIB}, not {self.trace_mib}")

    def element(self) -> Element:
        """Return the element for a domain's `<metadata>`, without attributes that are default."""
        timing = Element(_TAG, profile=self.profile)
        for owner, names in ((self.options, _OPTIONS), (self, _NUMBERS)):
            for name in names:
                if getattr(owner, name) != getattr(type(owner), name):
                    timing.set(name, str(getattr(owner, name)))
        if self.trace:
            timing.set("trace", "yes")
        timing.extend(Element(_FAULT_TAG, fault.attributes) for fault in self.faults)
        timing.extend(Element(_EXTENSION_TAG, name=name) for name in self.extensions)
        return timing


def without_namespace(timing: Element) -> str:
    """Return an element as libvirt takes it, to put it into the namespace itself."""
    for node in timing.iter():
        node.tag = _name(node)
    return ElementTree.tostring(timing, encoding="unicode")


def parse(domain: Element) -> Settings | None:
    """Return what a domain asks for, or None. Whatever is not fully understood is refused."""
    found = namespaces.our_elements(domain)
    if not found:
        return None
    timing = found[0]
    for node in found:
        if namespaces.of(node) != NAMESPACE:
            raise InputError(
                f"the metadata is in the namespace {namespaces.of(node)!r}, but this release reads "
                f"only {NAMESPACE!r}: correct it, or upgrade swtpm-timing"
            )
    if timing.tag != _TAG:
        raise InputError(f"unknown metadata element <{_name(timing)}>: it must be <timing>")
    if timing not in domain.findall("metadata/*"):
        raise InputError("<timing> is inside another element: put it directly in <metadata>")
    if (timing.text or "").strip():
        raise InputError('<timing> holds text: give settings as attributes, as in profile="NAME"')
    if others := set(found) - set(timing.iter()):
        raise InputError(f"the metadata has {len(others) + 1} timing elements: keep one")
    extensions = [child for child in timing if child.tag in (_EXTENSION_TAG, "extension")]
    faults = tuple(_fault(child) for child in timing if child not in extensions)
    settings = _settings(timing.attrib, faults)
    return dataclasses.replace(settings, extensions=tuple(map(_extension, extensions)))


def tpm_version(domain: Element) -> str | None:
    """Return the version of a domain's emulated TPM, if it has one."""
    backend = domain.find("devices/tpm/backend[@type='emulator']")
    return None if backend is None else backend.get("version", "2.0")


def profile_for(domain: Element, name: str) -> profiles.Profile:
    """Return the named profile, if this domain has an emulated TPM."""
    profile = profiles.find(name)
    if tpm_version(domain) is None:
        version = profile.tpm_version or "2.0"
        raise InputError(
            f"the VM has no emulated TPM for the profile {name} to time: add "
            f"<tpm><backend type='emulator' version='{version}'/></tpm> to its devices"
        )
    return profile


def manifest_for(domain: Element, settings: Settings, user: Account | None = None) -> str | None:
    """Return the manifest of the VM's extensions, if it has any, once they load as `user`."""
    if not settings.extensions:
        return None
    for name in set(settings.extensions) - {extension_files.ERASE}:
        extension_files.find(name)  # refuses a path
    return extension_files.manifest(settings.extensions, tpm_version(domain) or "", user)


def _extension(child: Element) -> str:
    if set(child.attrib) != {"name"} or len(child) or (child.text or "").strip():
        raise InputError('<extension> takes a name and no more: write <extension name="NAME"/>')
    return child.attrib["name"].strip()


def _fault(child: Element) -> Fault:
    """A child without a prefix counts too: that is how people type it."""
    if child.tag not in (_FAULT_TAG, "fault"):
        raise InputError(f"<timing> has the unknown child <{_name(child)}>: remove it")
    if len(child) or (child.text or "").strip():
        raise InputError('<fault> holds more than attributes: write it as <fault command="..."/>')
    return Fault.parse(child.attrib)


def _settings(attributes: dict[str, str], faults: tuple[Fault, ...]) -> Settings:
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
    numbers = {name: texts.pop(name) for name in _NUMBERS if name in texts}
    options = Options.parse({name: text.lower() for name, text in texts.items()})
    return Settings(
        profile, options, _SWITCH[trace.lower()], faults, **typed(numbers, _NUMBERS, "")
    )


def _name(node: Element) -> str:
    return node.tag.rpartition("}")[2]

"""The `<tpm:timing>` element of a domain's XML, which asks for a profile."""

from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from swtpm_timing.errors import InputError, suggestion
from swtpm_timing.faults import Fault
from swtpm_timing.options import typed
from swtpm_timing.plugin.settings import OPTIONS, Settings
from swtpm_timing.virt.domain import namespaces
from swtpm_timing.virt.domain.namespaces import NAMESPACE, PREFIX

_TAG = f"{{{NAMESPACE}}}timing"
_FAULT_TAG = f"{{{NAMESPACE}}}fault"
_EXTENSION_TAG = f"{{{NAMESPACE}}}extension"
_ATTRIBUTES = ("profile", "trace", *OPTIONS)

ElementTree.register_namespace(PREFIX, NAMESPACE)


def element(settings: Settings) -> Element:
    """Return the element for a domain's `<metadata>`, without attributes that are default."""
    timing = Element(_TAG, profile=settings.profile)
    for name, value in (settings.chosen | ({"trace": True} if settings.trace else {})).items():
        timing.set(name, "yes" if value is True else str(value))
    timing.extend(Element(_FAULT_TAG, fault.attributes) for fault in settings.faults)
    timing.extend(Element(_EXTENSION_TAG, name=name) for name in settings.extensions)
    return timing


def without_namespace(settings: Settings) -> str:
    """Return the element as libvirt's API takes it. libvirt adds the namespace itself."""
    timing = element(settings)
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
    settings = _settings(timing.attrib)
    return replace(settings, faults=faults, extensions=tuple(map(_extension, extensions)))


def tpm_version(domain: Element) -> str | None:
    """Return the version of a domain's emulated TPM, if it has one."""
    backend = domain.find("devices/tpm/backend[@type='emulator']")
    return None if backend is None else backend.get("version", "2.0")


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


def _settings(attributes: dict[str, str]) -> Settings:
    for name in attributes:
        if name not in _ATTRIBUTES:
            hint = suggestion(name.lower(), _ATTRIBUTES) or f" (it takes {', '.join(_ATTRIBUTES)})"
            raise InputError(f"<timing> has the unknown attribute {name!r}{hint}")
    texts = {name: text.strip() for name, text in attributes.items()}
    profile = texts.pop("profile", "")
    if not profile:
        raise InputError('<timing> needs profile="NAME": see `swtpm-timing profiles list`')
    trace = typed({"trace": texts.pop("trace", "no")}, {"trace": bool}, "attribute")["trace"]
    return Settings(profile, trace=trace).with_texts(texts)


def _name(node: Element) -> str:
    return node.tag.rpartition("}")[2]

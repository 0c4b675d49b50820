"""Our elements in a domain's XML: `<tpm:timing>`, and the note of a running VM's digests."""

import re
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from swtpm_timing import profiles
from swtpm_timing._support import formats
from swtpm_timing._support.accounts import Account
from swtpm_timing.errors import InputError, blamed, suggestion
from swtpm_timing.faults import Fault
from swtpm_timing.launch import compiler, extension_files, new_tpm
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import OPTIONS, TCG_BUS_MS, Options, typed
from swtpm_timing.profiles.store import SHIPPED
from swtpm_timing.virt import namespaces
from swtpm_timing.virt.namespaces import NAMESPACE, PREFIX

_ATTRIBUTES = ("profile", "trace", *OPTIONS)

ElementTree.register_namespace(PREFIX, NAMESPACE)


BUS_MS = {"qemu": TCG_BUS_MS}
"""What the virtual bus and Linux's driver add to a command, by the domain's type.

`./run bench bus` measures it. "qemu" is TCG; KVM has not been measured.
"""


NOTE_FORMAT = 1
# Outside `namespaces.PATTERN`: a note that was copied into a definition asks for nothing.
# Saved VMs hold this name, so it can never change.
_NOTE_FAMILY = "urn:timed-swtpm:figures:"
NOTE_NAMESPACE = f"{_NOTE_FAMILY}{NOTE_FORMAT}"
NOTE_PREFIX = "figures"


def element(settings: Settings) -> Element:
    """Return the element for a domain's `<metadata>`, without attributes that are default."""
    timing = Element(f"{{{NAMESPACE}}}timing", profile=settings.profile)
    for name, value in (
        settings.options.chosen | ({"trace": True} if settings.trace else {})
    ).items():
        timing.set(name, ("yes" if value else "no") if isinstance(value, bool) else str(value))
    for fault in settings.faults:
        SubElement(timing, f"{{{NAMESPACE}}}fault", fault.attributes)
    for name in settings.extensions:
        SubElement(timing, f"{{{NAMESPACE}}}extension", name=name)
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
        if namespaces.of(node) not in namespaces.KNOWN:
            raise InputError(
                f"the metadata is in the namespace {namespaces.of(node)!r}, but this release reads "
                f"only {NAMESPACE!r} and its version 1: correct it, or upgrade swtpm-timing"
            )
    if _name(timing) != "timing":
        raise InputError(f"unknown metadata element <{_name(timing)}>: it must be <timing>")
    if timing not in domain.findall("metadata/*"):
        raise InputError("<timing> is inside another element: put it directly in <metadata>")
    if (timing.text or "").strip():
        raise InputError('<timing> holds text: give settings as attributes, as in profile="NAME"')
    if others := set(found) - set(timing.iter()):
        raise InputError(f"the metadata has {len(others) + 1} timing elements: keep one")
    extensions = [child for child in timing if _is_named(child, "extension")]
    faults = tuple(_fault(child) for child in timing if child not in extensions)
    settings = _settings(timing)
    return replace(settings, faults=faults, extensions=tuple(map(_extension, extensions)))


def persona_is_off(domain: Element) -> bool:
    """Return whether a domain's element turns the persona off, even if it has other mistakes."""
    for timing in namespaces.our_elements(domain):
        default = "no" if namespaces.of(timing) == namespaces.VERSION_1 else ""
        if _name(timing) == "timing":
            return timing.get("persona", default).strip().lower() in ("no", "off", "false")
    return False


def extensions_in(domain: Element) -> tuple[str, ...]:
    """Return the extensions that a domain's element names, even if it has mistakes."""
    children = (one for node in namespaces.our_elements(domain) for one in node)
    return tuple(one.get("name", "").strip() for one in children if _name(one) == "extension")


def tpm_version(domain: Element) -> str | None:
    """Return the version of a domain's emulated TPM, if it has one."""
    backend = domain.find("devices/tpm/backend[@type='emulator']")
    return None if backend is None else backend.get("version", "2.0")


def _extension(child: Element) -> str:
    if set(child.attrib) != {"name"} or len(child) or (child.text or "").strip():
        raise InputError('<extension> takes a name and no more: write <extension name="NAME"/>')
    return child.attrib["name"].strip()


def _fault(child: Element) -> Fault:
    if not _is_named(child, "fault"):
        raise InputError(f"<timing> has the unknown child <{_name(child)}>: remove it")
    if len(child) or (child.text or "").strip():
        raise InputError('<fault> holds more than attributes: write it as <fault command="..."/>')
    return Fault.parse(child.attrib)


def _settings(timing: Element) -> Settings:
    for name in timing.attrib:
        if name not in _ATTRIBUTES:
            hint = suggestion(name.lower(), _ATTRIBUTES) or f" (it takes {', '.join(_ATTRIBUTES)})"
            raise InputError(f"<timing> has the unknown attribute {name!r}{hint}")
    texts = {name: text.strip() for name, text in timing.attrib.items()}
    profile = texts.pop("profile", "")
    if not profile:
        raise InputError('<timing> needs profile="NAME": see `swtpm-timing profiles list`')
    trace = typed({"trace": texts.pop("trace", "no")}, {"trace": bool}, "attribute")["trace"]
    if namespaces.of(timing) == namespaces.VERSION_1:
        return Settings(profile, Options(persona=False).with_texts(texts), trace, start="blank")
    return Settings(profile, Options().with_texts(texts), trace)


def _is_named(child: Element, name: str) -> bool:
    """A child without a prefix counts too: that is how people type it."""
    return _name(child) == name and namespaces.of(child) in ("", *namespaces.KNOWN)


def _name(node: Element) -> str:
    return node.tag.rpartition("}")[2]


def compile_for(
    domain: Element, settings: Settings, profile: profiles.Profile | None = None
) -> str:
    """Return the compiled settings. `profile` is the one that they name, if it has been read."""
    profile = profile or profiles.find(settings.profile)
    if tpm_version(domain) is None:
        raise InputError(
            f"the VM has no emulated TPM for the profile {profile.name} to time: add <tpm><backend"
            f" type='emulator' version='{profile.tpm_version or '2.0'}'/></tpm> to its devices"
        )
    if settings.options.bus_ms is None:
        settings = settings.with_options({"bus_ms": BUS_MS.get(domain.get("type", ""), 0.0)})
    return compiler.compile_settings(profile, settings, tpm_version(domain))


def texts_for(
    domain: Element, settings: Settings, profile: profiles.Profile, user: Account | None = None
) -> dict[str, str]:
    """Return the texts of the VM's files by their names in `VmFiles`. The settings come last."""
    compiled = compile_for(domain, settings, profile)
    texts = {"extensions": _manifest_for(domain, settings, user)}
    banks = domain.findall("devices/tpm/backend/active_pcr_banks/*")
    if banks and settings.options.pcr_banks:
        raise InputError("the VM has <active_pcr_banks>, which rules out pcr_banks: keep one")
    if tpm_version(domain) == "2.0":
        texts["steps"] = new_tpm.steps(
            profile, settings, after_swtpm_setup=True, keeps_banks=bool(banks)
        )
    if texts.get("steps") or (texts["extensions"] and banks):
        untimed = Settings(options=Options(mode="account", persona=False))
        texts["setup_settings"] = compiler.compile_settings(
            profiles.load(SHIPPED / "instant.toml"), untimed
        )
    return {name: text for name, text in texts.items() if text} | {"settings": compiled}


def _manifest_for(domain: Element, settings: Settings, user: Account | None = None) -> str | None:
    """Return the manifest of the VM's extensions, if it has any, once they load as `user`."""
    if not settings.extensions:
        return None
    for name in set(settings.extensions) - {extension_files.ERASE}:
        extension_files.find(name)  # refuses a path
    return extension_files.manifest(settings.extensions, tpm_version(domain) or "", user)


def digest_note(compiled: str, extensions_digest: str | None) -> str:
    """Return the element for compiled settings, as libvirt takes it: without its namespace."""
    header = compiler.header_of(compiled)
    running = Element("running", profile=header["profile"], digest=header["digest"])
    if "persona" in header:
        running.set("persona_digest", header["persona"])
    if extensions_digest:
        running.set("extensions_digest", extensions_digest)
    return ElementTree.tostring(running, encoding="unicode")


def noted_digests(domain: Element) -> dict[str, str]:
    """Return the attributes of the note in a domain's XML, if it has one."""
    for node in domain.iterfind("metadata/*"):
        if ours := re.fullmatch(rf"{{{_NOTE_FAMILY}([0-9]{{1,9}})}}running", node.tag):
            with blamed("the VM's note of its profile's digest"):
                formats.require_known(int(ours[1]), NOTE_FORMAT)
            return node.attrib
    return {}


def require_same_digests(arriving: Element, compiled: str, extensions_digest: str | None) -> None:
    """Refuse a VM that ran with other costs, persona or extensions under the same names."""
    here, there = compiler.header_of(compiled), noted_digests(arriving)
    if there and there.get("persona_digest") != here.get("persona"):
        raise InputError(
            "the VM would arrive with another persona than it started with: give both hosts the "
            f"same profile {here['profile']}, and leave `persona` in its XML as it is"
        )
    if there.get("profile") != here["profile"]:
        return
    if there.get("digest") != here["digest"]:
        raise InputError(
            f"the destination has other figures for the profile {here['profile']} "
            f"({here['digest']}) than the VM runs with ({there.get('digest')}): give both hosts "
            "the same profile, and if the source's has changed, `swtpm-timing attach --live` it"
        )
    if there.get("extensions_digest") != extensions_digest:
        raise InputError(
            "the destination has other code for the VM's extensions than it started with: give "
            "both hosts the same files in /etc/swtpm-timing/extensions"
        )

"""Finds the profile of the chip that reports some fixed properties, or else the nearest."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from swtpm_timing.errors import InputError
from swtpm_timing.profiles import Profile
from swtpm_timing.profiles.persona import from_text, shown_properties
from swtpm_timing.tpm.capabilities import VENDORS, Chip, getcap_properties

_FIRMWARE = ("firmware_version_1", "firmware_version_2")
_NAMING = ("manufacturer", "vendor_string_1", "vendor_string_2")
# From users' boot messages, and the README of wolfTPM. ST's chips have no id of their own.
_DEVICE_IDS = {
    0x1A: ("IFX", "SLB9665"),
    0x1B: ("IFX", "SLB9670"),
    0x1C: ("IFX", "SLB9673"),
    0x1D: ("IFX", "SLB9672"),
    0xFC: ("NTC", "NPCT75x"),
    0x701: ("NSG", "NS350"),
    0x3205: ("MCHP", ""),
}


@dataclass(frozen=True)
class Difference:
    property: str
    chip: str | int | None
    profile: str | int | None


@dataclass(frozen=True)
class Match:
    """It is `exact` if the whole firmware version was given, and is the profile's."""

    name: str
    exact: bool
    chip: str
    differences: list[Difference]


def properties_in(text: str) -> dict[str, int]:
    """Read what tpm2_getcap, Windows's tpmtool or Get-Tpm, or a booting Linux printed."""
    if values := getcap_properties(text):
        return values
    if booted := re.search(r"(\S+) TPM \(device-id (0x[0-9a-f]{1,4})\b", text, re.IGNORECASE):
        if booted[1] != "2.0" or int(booted[2], 16) not in _DEVICE_IDS:
            raise InputError(f"no profile is known for a TPM {booted[1]} with the id {booted[2]}")
        maker, model = _DEVICE_IDS[int(booted[2], 16)]
        texts = dict(zip(_NAMING, (maker, model[:4], model[4:]), strict=True))
        return {name: from_text(one) or 0 for name, one in texts.items()}
    # Windows translates its labels, so go by the values.
    found = re.findall(r":[ \t]*(\S[^:\n\0]{0,40}?)[ \t\0]*$", text, re.MULTILINE)
    makers = [one.upper() for one in found if one.upper() in {"AMD", *VENDORS}]
    versions = [_parts(one) for one in found if re.fullmatch(r"\d{1,5}(\.\d{1,5}){3}", one)]
    if not makers:
        return {}
    if len(set(makers)) > 1:
        raise InputError("this text names two manufacturers; give one TPM's at a time")
    values = {"manufacturer": from_text("STM " if makers[0] == "STM" else makers[0]) or 0}
    for major, minor, build, patch in (one for one in versions[-1:] if max(one) <= 0xFFFF):
        is_shifted = makers[0] == "IFX" and build > 0xFF  # 7.85.4555.0 is 7.85.17.51968
        second = build << (8 if is_shifted else 16) | patch
        values |= dict(zip(_FIRMWARE, (major << 16 | minor, second), strict=True))
    for revision in (one for one in found if re.fullmatch(r"1\.[1-9]\d", one)):
        values["revision"] = int(revision.replace(".", ""))
    return values


def match(values: Mapping[str, int], among: Iterable[Profile]) -> Match:
    if not values.keys() & {*_NAMING, _FIRMWARE[0]}:
        raise InputError(
            "no manufacturer, vendor string or firmware version is in this text; give it what"
            " `tpm2_getcap properties-fixed`, `tpmtool getdeviceinformation` or `Get-Tpm` prints,"
            " or Linux's boot message"
        )
    # Half a version is read as its first two numbers, so the second half alone must be left out.
    values = {k: v for k, v in values.items() if k != _FIRMWARE[1] or _FIRMWARE[0] in values}
    chip = Chip.from_properties(values)
    chips = (one for one in among if one.tpm_version == "2.0" and one.vendor)
    nearest = min(chips, key=lambda profile: _distance(values, chip, profile))
    differences = _differences(values, chip, nearest)
    is_other = {"vendor", "firmware", *_NAMING} & {one.property for one in differences}
    return Match(nearest.name, _FIRMWARE[1] in values and not is_other, str(chip), differences)


def _own(profile: Profile) -> dict[str, int]:
    return profile.persona.values if profile.persona else {}


def _differences(values: Mapping[str, int], chip: Chip, profile: Profile) -> list[Difference]:
    own = shown_properties(_own(profile))
    found = [
        Difference(name, value, own[name])
        for name, value in shown_properties(values).items()
        if own.get(name, value) != value and name not in _FIRMWARE
    ]
    is_same = all(name in values and values[name] == _own(profile).get(name) for name in _FIRMWARE)
    if chip.firmware and not is_same and not f"{profile.firmware}.".startswith(f"{chip.firmware}."):
        found.insert(0, Difference("firmware", chip.firmware, profile.firmware))
    if "manufacturer" not in own and chip.vendor not in ("", profile.vendor):
        found.insert(0, Difference("vendor", chip.vendor, profile.vendor))
    return found


def _distance(values: Mapping[str, int], chip: Chip, profile: Profile) -> tuple[object, ...]:
    """The vendor counts most, then the revision, the model, the firmware's series, and all else."""
    differing = {one.property for one in _differences(values, chip, profile)}
    is_other_vendor = bool({"vendor", "manufacturer"} & differing)
    if "vendor_string_1" in _own(profile):
        is_other_model = bool(differing.intersection(_NAMING))
    else:
        is_other_model = not _plain(chip.model).startswith(_plain(profile.model) or "?")
    pairs = zip(_parts(chip.firmware), _parts(profile.firmware), strict=False)
    steps: list[float] = [abs(ours - theirs) for ours, theirs in pairs] or [math.inf]
    if is_other_vendor:  # two vendors' versions say nothing of each other
        return True, not profile.firmware, len(differing), profile.name
    revision = values.get("revision")
    is_other_revision = bool(revision) and revision != _own(profile).get("revision")
    newest_first = [-part for part in _parts(profile.firmware)]
    rest = steps, len(differing), newest_first, profile.is_alias or profile.what_if
    return False, is_other_revision, is_other_model, *rest


def _plain(model: str | None) -> str:
    return re.sub(r"[\W_]", "", model or "").lower()


def _parts(firmware: str | None) -> list[int]:
    return [int(part) for part in re.findall("[0-9]{1,9}", firmware or "")]

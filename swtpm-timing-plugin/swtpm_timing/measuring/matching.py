"""Finds the profile of the chip that reports some fixed properties, or else the nearest."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from swtpm_timing.errors import InputError
from swtpm_timing.profiles import Profile, persona_format
from swtpm_timing.tpm.identity import Chip

_FIRMWARE = ("firmware_version_1", "firmware_version_2")
_NAMING = ("manufacturer", "vendor_string_1", "vendor_string_2")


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


def match(values: Mapping[str, int], among: Iterable[Profile]) -> Match:
    if not values.keys() & {*_NAMING, _FIRMWARE[0]}:
        raise InputError(
            "no manufacturer, vendor string or firmware version is in this text; give it what"
            " `tpm2_getcap properties-fixed` prints"
        )
    # Half a version is read as its first two numbers, so the second half alone must be left out.
    values = {k: v for k, v in values.items() if k != _FIRMWARE[1] or _FIRMWARE[0] in values}
    chip = Chip.from_properties(values)
    chips = (
        one
        for one in among
        if one.tpm_version == "2.0" and one.vendor
        if not one.parent or one.parent.firmware != one.firmware  # a short name is no other chip
    )
    nearest = min(chips, key=lambda profile: _distance(values, chip, profile))
    differences = _differences(values, chip, nearest)
    is_other = {"vendor", "firmware", *_NAMING} & {one.property for one in differences}
    return Match(nearest.name, _FIRMWARE[1] in values and not is_other, str(chip), differences)


def _own(profile: Profile) -> dict[str, int]:
    return profile.persona.values if profile.persona else {}


def _differences(values: Mapping[str, int], chip: Chip, profile: Profile) -> list[Difference]:
    own = persona_format.shown(_own(profile))
    found = [
        Difference(name, value, own[name])
        for name, value in persona_format.shown(values).items()
        if own.get(name, value) != value and name not in _FIRMWARE
    ]
    if chip.firmware and not f"{profile.firmware}.".startswith(f"{chip.firmware}."):
        found.insert(0, Difference("firmware", chip.firmware, profile.firmware))
    if "manufacturer" not in own and chip.vendor not in ("", profile.vendor):
        found.insert(0, Difference("vendor", chip.vendor, profile.vendor))
    return found


def _distance(values: Mapping[str, int], chip: Chip, profile: Profile) -> tuple[object, ...]:
    """The vendor counts most, then the model, the firmware's series, and all else."""
    differing = {one.property for one in _differences(values, chip, profile)}
    is_other_vendor = bool({"vendor", "manufacturer"} & differing)
    if "vendor_string_1" in _own(profile):
        is_other_model = bool(differing.intersection(_NAMING))
    else:
        is_other_model = not _plain(chip.model).startswith(_plain(profile.model) or "?")
    pairs = zip(_parts(chip.firmware), _parts(profile.firmware), strict=False)
    steps: list[float] = [abs(ours - theirs) for ours, theirs in pairs] or [math.inf]
    if is_other_vendor:  # two vendors' versions say nothing of each other
        return True, not profile.persona, len(differing), profile.name
    return False, is_other_model, steps, not profile.persona, len(differing), profile.name


def _plain(model: str | None) -> str:
    return re.sub(r"[\W_]", "", model or "").lower()


def _parts(firmware: str | None) -> list[int]:
    return [int(part) for part in re.findall("[0-9]{1,9}", firmware or "")]

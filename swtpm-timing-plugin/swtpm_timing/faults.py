"""Ways to make a TPM misbehave on purpose. docs/faults.md is the manual."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from swtpm_timing.errors import InputError, suggestion
from swtpm_timing.options import typed
from swtpm_timing.pricing import COMMANDS, spelling_of, version_of

# The codes of a TPM 1.2, which has only TPM_RETRY and TPM_DOING_SELFTEST, and of a TPM 2.0.
ANSWERS = {
    "retry": (0x800, 0x922),
    "testing": (0x802, 0x90A),
    "yielded": (0x800, 0x908),
    "nv_rate": (0x800, 0x920),
}
ANY_COMMAND = "*"
MAX_FAULTS = 16
MAX_STALL_MS = 86_400_000
EXTENDABLE_PCRS = (*range(17), 23)  # at locality 0

_CODE = re.compile("0x(?!0+$)[0-9a-f]{1,8}")
_TYPES = {
    "command": str,
    "stall_ms": float,
    "answer": str,
    "nth": int,
    "probability": float,
    "extend_pcr": int,
    "for_ms": float,
    "until": str,
}


@dataclass(frozen=True)
class Fault:
    """Stalls a command, answers it with an error without running it, or extends a PCR first.

    It applies every time, only the `nth` time, or each time with a seeded `probability`. With
    `for_ms` it applies for that long, from the first such command or from the `nth`. With
    `until="reset"`, every later command gets its answer too.
    """

    command: str
    stall_ms: float | None = None
    answer: str | None = None
    nth: int | None = None
    probability: float | None = None
    extend_pcr: int | None = None
    for_ms: float | None = None
    until: str | None = None

    def __post_init__(self) -> None:
        if self.command not in (ANY_COMMAND, spelling_of(self.command)):
            hint = suggestion(self.command, COMMANDS)
            raise InputError(f"a fault names the unknown command {self.command!r}{hint}")
        if self.stall_ms is None and self.answer is None and self.extend_pcr is None:
            raise self._error("needs stall_ms or answer, or extend_pcr")
        for name, time_ms in (("stall_ms", self.stall_ms), ("for_ms", self.for_ms)):
            if time_ms is not None and not 0 < time_ms <= MAX_STALL_MS:
                raise self._error(f"{name} must be above 0 and at most {MAX_STALL_MS}")
        if self.extend_pcr not in (None, *EXTENDABLE_PCRS):
            raise self._error("extend_pcr must be from 0 to 16, or 23")
        if self.answer not in (None, *ANSWERS) and not _CODE.fullmatch(self.answer or ""):
            raise self._error(f"answer must be one of {', '.join(ANSWERS)}, or a code like 0x101")
        if self.until is not None and (self.until != "reset" or not self.answer):
            raise self._error("until takes only reset, and needs an answer")
        if self.nth is not None and not 1 <= self.nth < 2**64:
            raise self._error("nth counts from 1")
        if self.probability is not None and not 0 <= self.probability <= 1:
            raise self._error("probability must be from 0 to 1")
        if self.nth is not None and self.probability is not None:
            raise self._error("takes nth or probability, not both")

    @classmethod
    def parse(cls, texts: Mapping[str, str]) -> "Fault":
        """Make a fault from its names and values as text, such as XML attributes."""
        values = typed(texts, _TYPES, "setting of a fault")
        if "command" not in values:
            raise InputError(
                f"a fault needs a command, such as TPM2_Sign, or {ANY_COMMAND} for any"
            )
        values["command"] = spelling_of(values["command"]) or values["command"]
        if "answer" in values:
            values["answer"] = re.sub("^tpm2?_(rc_)?", "", values["answer"].lower())
        if "until" in values:
            values["until"] = values["until"].lower()
        return cls(**values)

    @classmethod
    def from_spec(cls, spec: str) -> "Fault":
        """Read `COMMAND,NAME=VALUE,...`, which is also what `str` gives."""
        texts: dict[str, str] = {}
        for part in spec.split(","):
            name, has_name, text = part.rpartition("=")
            name = name.strip().lower() if has_name else "command"
            if name in texts:
                raise InputError(
                    f"the fault {spec!r} gives its {name} twice;"
                    " write it like TPM2_Sign,stall_ms=3000,nth=2"
                )
            texts[name] = text
        return cls.parse(texts)

    @property
    def codes(self) -> tuple[int, int]:
        """The answer of a TPM 1.2 and of a TPM 2.0, or zeros."""
        return ANSWERS.get(self.answer or "") or (code := int(self.answer or "0", 16), code)

    @property
    def attributes(self) -> dict[str, str]:
        """The settings as text, in the form that `parse` takes."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return {name: str(value).removesuffix(".0") for name, value in given.items()}

    def __str__(self) -> str:
        settings = ",".join(f"{name}={text}" for name, text in self.attributes.items())
        return settings.removeprefix("command=")

    def require_version(self, tpm_version: str) -> None:
        """Refuse a fault that could never apply."""
        if self.command != ANY_COMMAND and version_of(self.command) != tpm_version:
            raise self._error(f"a TPM {tpm_version} has no such command")

    def _error(self, cause: str) -> InputError:
        return InputError(f"the fault {self}: {cause}")

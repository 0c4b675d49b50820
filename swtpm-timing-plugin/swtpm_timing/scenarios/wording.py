"""The notes that are printed under a result."""

from swtpm_timing.scenarios.results import Result
from swtpm_timing.traces import ranges


def notes(result: Result) -> list[str]:
    lines = [
        f"Attack {phase.name} was refused: {phase.refusal}."
        for phase in result.phases
        if phase.refusal is not None
    ]
    if result.tpm and result.tpm.charged_ms:
        real = ranges.shown(result.tpm.charged_low_ms, result.tpm.charged_high_ms)
        lines.append(f"On the real chip, the trusted phases' commands should take {real} ms.")
    if result.profile is None:
        lines.append(
            "Stock swtpm leaves no trace. The profile `instant` traces it at its own speed."
        )
    elif result.options.mode == "account":
        lines.append("In account mode nothing waits: the time elapsed leaves out what was charged.")
    elif result.tpm and result.tpm.charged_ms and result.tpm.late:
        lines.append(f"{result.tpm.late} of {result.tpm.count} replies came later than charged.")
    if result.accelerator == "tcg":
        lines.append(
            "The guest's CPU was emulated (TCG): time outside the TPM is longer than real."
        )
    else:
        lines.append("The guest ran on the host's CPU (KVM).")
    return lines

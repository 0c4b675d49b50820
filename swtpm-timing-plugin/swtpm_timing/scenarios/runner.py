"""Runs a scenario: checks the request, restores the guests, calls the code, reads the traces."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol
from xml.etree.ElementTree import Element

from swtpm_timing import profiles, traces
from swtpm_timing._support import outfile
from swtpm_timing._support.messages import Progress, quiet
from swtpm_timing.errors import Error, InputError
from swtpm_timing.guests import domain, images, machines
from swtpm_timing.guests.domain import Hardware
from swtpm_timing.guests.guest import TIMEOUT_S, Guest
from swtpm_timing.launch import compiler, extension_files
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.scenarios import results, without_vm
from swtpm_timing.scenarios.application import Application, assignments
from swtpm_timing.scenarios.definition import GuestPlan, Value, cause_of
from swtpm_timing.scenarios.run import Phases, Run
from swtpm_timing.virt.lab import Lab


class Software(Protocol):
    """What a plan runs: a `Scenario`, or a user's `Application`."""

    @property
    def name(self) -> str: ...

    @property
    def folder(self) -> Path | None:
        """Where its Python code is, if it has any."""

    @property
    def tpm_versions(self) -> tuple[str, ...]: ...

    @property
    def guests(self) -> Mapping[str, GuestPlan]: ...

    @property
    def extensions(self) -> Mapping[str, tuple[str, ...]]: ...

    @property
    def on_host(self) -> Application | None:
        """What to run on this host, if it uses no VM."""

    @property
    def is_self_contained(self) -> bool:
        """Whether it runs only what is in its `inputs`, its guests and this package."""

    def inputs(self) -> object:
        """Return plain values that change whenever its files or settings do."""

    def values(self, given: Mapping[str, Value]) -> dict[str, Value]: ...

    def image(self, progress: Progress) -> images.Image: ...

    def code(self) -> Callable[[Run], None]: ...

    def shell(self, guest: Guest, variables: str, /) -> int: ...


@dataclass(frozen=True)
class Plan:
    """A run that was checked and can start. Make one with `plan`."""

    scenario: Software
    code: Callable[[Run], None]
    tpm_version: str
    profile: profiles.Profile | None
    settings: Settings
    parameters: dict[str, Value]

    @property
    def in_vm(self) -> bool:
        return not self.scenario.on_host

    @property
    def made_as(self) -> machines.MadeAs | None:
        return machines.made_as(self.profile, self.settings)

    @property
    def persona_of(self) -> profiles.Profile | None:
        return self.profile if self.profile and self.settings.persona_of(self.profile) else None


def plan(
    scenario: Software,
    profile: str | profiles.Profile | None = None,
    tpm_version: str | None = None,
    parameters: Mapping[str, Value] | None = None,
    options: Options | None = None,
    **other_options: Any,
) -> Plan:
    """Find every mistake that can be found without a VM.

    A profile may be given by its name or its file. No profile means stock swtpm.
    """
    chip = profiles.load(profile) if isinstance(profile, str) else profile
    settings = Settings(options=options or Options()).with_options(other_options)
    chosen = [name for name, value in settings.options.chosen.items() if value is not False]
    if chip is None and chosen:
        raise InputError(f"stock swtpm has no {', '.join(chosen)}: name a profile")
    version = tpm_version or (chip and chip.tpm_version) or scenario.tpm_versions[0]
    if version not in scenario.tpm_versions:
        supported = " and ".join(scenario.tpm_versions)
        raise InputError(f"{scenario.name} runs on TPM {supported}, not on TPM {version}")
    if chip:
        chip.require_version(version)
        compiler.compile_settings(chip, settings, version)
    for name in scenario.extensions.get(version, ()):
        extension_files.find(name)
        if chip is None:
            raise InputError(f"stock swtpm lacks the extension {name}: try the profile instant")
    values = scenario.values(parameters or {})
    return Plan(scenario, scenario.code(), version, chip, settings.resolved(chip), values)


def prepare(
    lab: Lab,
    scenario: Software,
    tpm_version: str,
    progress: Progress = quiet,
    made_as: machines.MadeAs | None = None,
    timeout_s: float = TIMEOUT_S,
) -> dict[str, machines.Saved]:
    """Return the scenario's saved guests, building and booting whatever the cache lacks."""
    image = scenario.image(progress)
    states = {}
    for name, guest in scenario.guests.items():
        vm = f"{scenario.name}-{name}"
        version = tpm_version if guest.uses_tpm else "2.0"  # one saved guest serves both
        hardware = Hardware(
            vm, image, version, guest.memory_mib, guest.kernel_arguments, guest.boot_loader
        )
        chip = made_as if guest.uses_tpm else None
        states[name] = machines.saved(
            lab,
            hardware,
            guest.prepare,
            progress,
            guest.prepare_stdin,
            chip,
            powered_off=guest.powered_off,
            boot=guest.boot,
            timeout_s=max(timeout_s, TIMEOUT_S),
        )
    return states


def execute(
    lab: Lab,
    plan: Plan,
    *,
    progress: Progress = quiet,
    timeout_s: float = TIMEOUT_S,
    keep: Path | None = None,
) -> results.Result:
    """Run a plan. The folder `keep` gets each guest's logs and packages, also on failure."""
    scenario, profile = plan.scenario, plan.profile
    if keep:
        outfile.make_folder(keep)
    states = prepare(lab, scenario, plan.tpm_version, progress, plan.made_as, timeout_s)
    title = f"{scenario.name} on {profile.name if profile else 'stock swtpm'}"
    progress(f"{title}: restoring {', '.join(states)}")
    with ExitStack() as stack:
        guests, timing = {}, _timing(stack, lab, plan)
        for name, link in domain.links(list(states)).items():
            own_timing = timing if scenario.guests[name].uses_tpm else None
            machine = machines.restored(lab, states[name], own_timing, link, timeout_s)
            guests[name] = stack.enter_context(machine)
            if keep and (packages := states[name].packages):
                outfile.write(keep / f"{name}{results.PACKAGES}", packages.encode(), 0o600)
                outfile.hand_over(keep / f"{name}{results.PACKAGES}")
            if keep:
                stack.callback(_keep_logs, keep / name, guests[name].trace, guests[name].console)
        run = Run(
            guests, plan.tpm_version, plan.parameters, lambda at: progress(f"{title}: {at}"), keep
        )
        with _explaining(plan, run, guests):
            plan.code(run)
        state = next(iter(states.values()))
        return _result(plan, run, state.accelerator, state.hardware.image.digest)


def execute_without_vm(plan: Plan, timeout_s: float, keep: Path) -> results.Result:
    """Run the plan of an application that has `vm = false`."""
    assert plan.scenario.on_host
    with _host(plan, timeout_s) as host:
        phases = Phases({"guest": host.trace})
        try:
            with _explaining(plan, phases, {}):
                variables = assignments(plan.tpm_version, plan.parameters)
                plan.scenario.on_host.run_command(phases, host, variables, keep)
            return _result(plan, phases, "", "")
        finally:
            _keep_logs(keep / "guest", host.trace, None)


def shell(lab: Lab | None, plan: Plan, progress: Progress) -> int:
    """Open a shell where a run would begin, in its first guest. Return the shell's status."""
    scenario, variables = plan.scenario, assignments(plan.tpm_version, plan.parameters)
    if lab is None:
        with _host(plan, TIMEOUT_S) as host:
            return host.interact(f'exec env {variables} "${{SHELL:-sh}}"')
    states = prepare(lab, scenario, plan.tpm_version, progress, plan.made_as)
    name, state = next(iter(states.items()))
    with ExitStack() as stack:
        timing = _timing(stack, lab, plan) if scenario.guests[name].uses_tpm else None
        guest = stack.enter_context(machines.restored(lab, state, timing))
        if not state.hardware.image.user:
            raise InputError('a shell requires a login, and this image has login = "none"')
        if not state.has_started:
            guest.power_on()
        return scenario.shell(guest, variables)


def _host(plan: Plan, timeout_s: float) -> AbstractContextManager[without_vm.Host]:
    own = plan.scenario.on_host
    assert own
    commands = own.guests["guest"].prepare
    return without_vm.started(own.archive, commands, plan.profile, plan.settings, timeout_s)


def _timing(stack: ExitStack, lab: Lab, plan: Plan) -> Element | None:
    if not plan.profile:
        return None
    settings = replace(plan.settings, extensions=plan.scenario.extensions.get(plan.tpm_version, ()))
    return stack.enter_context(machines.timing_in(lab, plan.profile, settings))


def _result(plan: Plan, run: Phases, accelerator: str, image_digest: str) -> results.Result:
    return results.Result(
        scenario=plan.scenario.name,
        tpm_version=plan.tpm_version,
        profile=plan.profile.name if plan.profile else None,
        profile_digest=profiles.digest(plan.profile) if plan.profile else None,
        options=plan.settings.options,
        parameters=plan.parameters,
        accelerator=accelerator,
        image_digest=image_digest,
        phases=results.phases(run.spans, run.traces),
        tpm=results.trusted_total(run.spans, run.traces),
        metrics=run.metrics,
        other_options=plan.settings.options.others,
    )


@contextmanager
def _explaining(plan: Plan, run: Phases, guests: Mapping[str, Guest]) -> Iterator[None]:
    """Add to a failure its phase, what the persona refused, and the guests' consoles."""
    try:
        yield
    except Exception as error:
        if run.current:
            step = f"in phase {run.current.name}"
        else:
            step = f"after phase {run.spans[-1].name}" if run.spans else "before its first phase"
        lines = [f"{plan.scenario.name} failed {step}: {cause_of(error, plan.scenario.folder)}"]
        if plan.persona_of and (refused := _refusals(run)):
            lines.append(
                f"The persona of {plan.persona_of.name} refused {', '.join(refused)}. To run"
                " without it, use --no-persona, or persona = false in a study."
            )
        lines += [guest.console_tail() for guest in guests.values()]
        raise Error("\n".join(lines).strip()) from error


def _refusals(run: Phases) -> list[str]:
    """Return the last few commands that the persona refused, each with its reason."""
    with warnings.catch_warnings(action="ignore"):  # A line may be half written.
        records = (one for path in run.traces.values() for one in traces.read(path))
        return [*{f"{one.command} ({one.refused})": 0 for one in records if one.refused}][-5:]


def _keep_logs(stem: Path, trace: Path | None, console: Path | None) -> None:
    if trace:
        traces.copy(trace, Path(f"{stem}.trace.jsonl"))
    if console:
        outfile.write(Path(f"{stem}.console.log"), console.read_bytes(), 0o600)
        outfile.hand_over(Path(f"{stem}.console.log"))

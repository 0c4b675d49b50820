"""Runs a scenario: checks the request, restores the guests, calls the code, reads the traces."""

import importlib.util
import shlex
import shutil
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast
from xml.etree.ElementTree import Element

from swtpm_timing import profiles
from swtpm_timing._support.messages import Progress, quiet
from swtpm_timing.errors import Error, InputError
from swtpm_timing.guests import machines, network
from swtpm_timing.guests.domain import Hardware
from swtpm_timing.guests.guest import TIMEOUT_S, Guest
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler, extension_files
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.scenarios import results, without_vm
from swtpm_timing.scenarios.application import FOLDER, Application, text_of
from swtpm_timing.scenarios.definition import Scenario, Value
from swtpm_timing.scenarios.run import Run
from swtpm_timing.virt.lab import Lab


@dataclass(frozen=True)
class Plan:
    """A run that was checked and can start. Make one with `plan`."""

    scenario: Scenario
    code: Callable[[Run], None]
    tpm_version: str
    profile: profiles.Profile | None
    settings: Settings
    parameters: dict[str, Value]

    @property
    def in_vm(self) -> bool:
        return not isinstance(self.scenario, Application) or self.scenario.in_vm

    @property
    def persona_of(self) -> profiles.Profile | None:
        return self.profile if self.settings.persona else None


def plan(
    scenario: Scenario,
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
    if chip is None and settings.chosen:
        raise InputError(f"stock swtpm has no {', '.join(settings.chosen)}: name a profile")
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
    code = scenario.main if isinstance(scenario, Application) else _load_code(scenario)
    return Plan(scenario, code, version, chip, settings, values)


def prepare(
    lab: Lab,
    scenario: Scenario,
    tpm_version: str,
    progress: Progress = quiet,
    persona_of: profiles.Profile | None = None,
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
        chip = persona_of if guest.uses_tpm else None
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
    """Run a plan. The folder `keep` gets each guest's trace and console log, also on failure."""
    scenario, profile = plan.scenario, plan.profile
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
    states = prepare(lab, scenario, plan.tpm_version, progress, plan.persona_of, timeout_s)
    title = f"{scenario.name} on {profile.name if profile else 'stock swtpm'}"
    progress(f"{title}: restoring {', '.join(states)}")
    with ExitStack() as stack:
        guests, timing = {}, _timing(stack, lab, plan)
        for name, link in network.links(list(states)).items():
            own_timing = timing if scenario.guests[name].uses_tpm else None
            machine = machines.restored(lab, states[name], own_timing, link, timeout_s)
            guests[name] = stack.enter_context(machine)
            if keep:
                stack.callback(_keep_logs, guests[name], keep / name)
        state = next(iter(states.values()))
        digest = state.hardware.image.digest
        return _run(
            plan, guests, lambda at: progress(f"{title}: {at}"), state.accelerator, digest, keep
        )


def execute_without_vm(plan: Plan, timeout_s: float, keep: Path) -> results.Result:
    """Run the plan of an application that has `vm = false`."""
    assert isinstance(plan.scenario, Application)
    archive, prepare = plan.scenario.archive, plan.scenario.guests["guest"].prepare
    with without_vm.started(archive, prepare, plan.profile, plan.settings, timeout_s) as host:
        guest = cast(Guest, host)
        try:
            return _run(plan, {"guest": guest}, quiet, "", "", keep)
        finally:
            if host.trace:
                shutil.copyfile(host.trace, keep / "guest.trace.jsonl")


def shell(lab: Lab | None, plan: Plan, progress: Progress) -> int:
    """Open a shell where a run would begin, in its first guest. Return the shell's status."""
    scenario, values = plan.scenario, {"TPM_VERSION": plan.tpm_version, **plan.parameters}
    variables = shlex.join(f"{name}={text_of(value)}" for name, value in values.items())
    if lab is None:
        assert isinstance(scenario, Application)
        parts = scenario.archive, scenario.guests["guest"].prepare, plan.profile, plan.settings
        with without_vm.started(*parts, TIMEOUT_S) as host:
            return host.interact(f'exec env {variables} "${{SHELL:-sh}}"')
    name, state = next(
        iter(prepare(lab, scenario, plan.tpm_version, progress, plan.persona_of).items())
    )
    with ExitStack() as stack:
        timing = _timing(stack, lab, plan) if scenario.guests[name].uses_tpm else None
        guest = stack.enter_context(machines.restored(lab, state, timing))
        if not state.hardware.image.user:
            raise InputError('this image has login = "none", and so no shell')
        if not state.has_started:
            guest.power_on()
        if not isinstance(scenario, Application):
            return guest.ssh.interact("exec bash")
        scenario.install(guest)
        return guest.ssh.interact(f'cd {FOLDER} && exec env {variables} "${{SHELL:-sh}}"')


def _timing(stack: ExitStack, lab: Lab, plan: Plan) -> Element | None:
    if not plan.profile:
        return None
    settings = replace(plan.settings, extensions=plan.scenario.extensions.get(plan.tpm_version, ()))
    return stack.enter_context(machines.timing_in(lab, plan.profile, settings))


def _run(
    plan: Plan,
    guests: Mapping[str, Guest],
    progress: Progress,
    accelerator: str,
    image_digest: str,
    keep: Path | None,
) -> results.Result:
    run = Run(guests, plan.tpm_version, plan.parameters, progress, keep)
    _call(plan, run)
    files = {name: guest.trace for name, guest in guests.items() if guest.trace}
    return results.Result(
        scenario=plan.scenario.name,
        tpm_version=plan.tpm_version,
        profile=plan.profile.name if plan.profile else None,
        profile_digest=profiles.digest(plan.profile) if plan.profile else None,
        options=plan.settings.options,
        parameters=plan.parameters,
        accelerator=accelerator,
        image_digest=image_digest,
        phases=results.phases(run.spans, files),
        tpm=results.trusted_total(run.spans, files),
        metrics=run.metrics,
        other_options=plan.settings.other_options,
    )


def _call(plan: Plan, run: Run) -> None:
    try:
        plan.code(run)
    except Exception as error:
        if run.current:
            step = f"in phase {run.current.name}"
        else:
            step = f"after phase {run.spans[-1].name}" if run.spans else "before its first phase"
        failure = f"{plan.scenario.name} failed {step}: {_cause(error, plan.scenario)}"
        consoles = [guest.console_tail() for guest in run.guests.values()]
        raise Error("\n".join([failure, *consoles]).strip()) from error


def _load_code(scenario: Scenario) -> Callable[[Run], None]:
    """Import scenario.py as a package, so that `from . import x` finds the files beside it."""
    path = scenario.folder / "scenario.py"
    name = f"swtpm_timing_scenario_{abs(hash(path))}"
    folders = [str(scenario.folder)]
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=folders)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{path} cannot be loaded: {_cause(error, scenario)}") from error
    code: Callable[[Run], None] | None = getattr(module, "main", None)
    if not callable(code):
        raise InputError(f"{path} must define main(run)")
    return code


def _cause(error: Exception, scenario: Scenario) -> str:
    """Describe an exception. An unexpected one gets its place in the scenario's code."""
    if isinstance(error, Error):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(scenario.folder)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def _keep_logs(guest: Guest, stem: Path) -> None:
    shutil.copyfile(guest.console, f"{stem}.console.log")
    if guest.trace:
        shutil.copyfile(guest.trace, f"{stem}.trace.jsonl")

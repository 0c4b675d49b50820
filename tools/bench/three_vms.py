"""Three VMs at once, on two chips and on stock swtpm, each timed from the inside."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from swtpm_timing import traces
from swtpm_timing.guests import domain, machines
from swtpm_timing.guests.guest import Guest
from swtpm_timing.launch.settings import Settings
from swtpm_timing.options import Options
from swtpm_timing.scenarios import definition, runner
from swtpm_timing.virt import metadata
from swtpm_timing.virt.lab import Lab

PROFILES = {"infineon": "infineon-1.2", "atmel": "atmel-1.2", "stock": None}
ORDINALS = {"TPM_Seal": 0x17, "TPM_Unseal": 0x18}

_VAULT = "/opt/sealed-storage/vault-1.2"


@contextmanager
def running(lab: Lab) -> Iterator[dict[str, Guest]]:
    """Start the VMs. Each has a storage key, which no chip had to make at its own speed."""
    scenario = definition.find("sealed-storage")
    plan = scenario.guests["guest"]
    keyed = replace(plan, prepare=f"{plan.prepare} && {_VAULT} create-key")
    # The stock VM is the scenario's own, which spares a boot.
    plans = {"infineon": keyed, "atmel": keyed, "guest": plan}
    states = runner.prepare(lab, replace(scenario, guests=plans), "1.2")
    states["stock"] = states.pop("guest")
    with ExitStack() as stack:
        guests = {}
        for name, link in domain.links(list(PROFILES)).items():
            profile = PROFILES[name]
            timing = metadata.element(Settings(profile, Options(), trace=True)) if profile else None
            guests[name] = stack.enter_context(machines.restored(lab, states[name], timing, link))
        guests["stock"].run(f"{_VAULT} create-key")
        yield guests


def seal_and_unseal(guests: dict[str, Guest], pieces: int) -> dict[str, dict[str, list[float]]]:
    """Work in all guests at once. Return each guest's own timings of each command, in ms."""
    stopwatch = Path(__file__).with_name("guest_stopwatch.py").read_bytes()
    work = f"head -c {144 * pieces} /dev/urandom | {_VAULT} seal /bin/sh; {_VAULT} unseal /bin/sh"

    def measure(guest: Guest) -> dict[str, list[float]]:
        times = json.loads(guest.run(f"python3 - '{work}'", stopwatch))
        return {name: [ms for code, ms in times if code == one] for name, one in ORDINALS.items()}

    with ThreadPoolExecutor() as pool:
        return dict(zip(guests, pool.map(measure, guests.values()), strict=True))


def traced(guest: Guest, command: str) -> list[traces.Record]:
    assert guest.trace
    return [record for record in traces.read(guest.trace) if record.command == command]

"""Commands that make, load, move and attest to objects."""

import itertools
from collections.abc import Iterator

from swtpm_timing.measuring.workloads.state_steps import pcr_selection
from swtpm_timing.measuring.workloads.workbench import Step, Test, Workbench
from swtpm_timing.tpm import tpm2_templates as templates
from swtpm_timing.tpm.tpm2 import EMPTY, NULL_HIERARCHY, Code, creation, sized
from swtpm_timing.tpm.wire import u32

_NONCE = sized(bytes(32))


def create(bench: Workbench, test: Test) -> Iterator[Step]:
    template = bench.template(test)
    yield lambda: bench.tpm.create(bench.parent, template)


def create_loaded(bench: Workbench, test: Test) -> Iterator[Step]:
    tpm, parameters = bench.tpm, creation(bench.template(test))
    yield lambda: tpm.flush(tpm.call(test.code, parameters, authorized=[bench.parent]).number(4))


def create_primary(bench: Workbench, test: Test) -> Iterator[Step]:
    """One template would time the same search for primes again and again, so each is new."""
    each = (templates.storage(test.get("key"), u32(number)) for number in itertools.count())
    yield lambda: bench.tpm.flush(bench.tpm.create_primary(next(each)))


def load(bench: Workbench, test: Test) -> Iterator[Step]:
    blob = bench.blob(test)
    yield lambda: bench.tpm.flush(bench.tpm.load(bench.parent, blob))


def load_external(bench: Workbench, test: Test) -> Iterator[Step]:
    parameters = EMPTY + sized(bench.blob(test).public) + u32(NULL_HIERARCHY)
    yield lambda: bench.tpm.flush(bench.tpm.call(test.code, parameters).number(4))


def look_at_key(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        yield lambda: bench.tpm.call(test.code, handles=[key])


def context_load(bench: Workbench, test: Test) -> Iterator[Step]:
    with bench.key(test) as key:
        context = bench.tpm.call(Code.ContextSave, handles=[key]).rest
    yield lambda: bench.tpm.flush(bench.tpm.call(test.code, context).number(4))


def unseal(bench: Workbench, test: Test) -> Iterator[Step]:
    blob = bench.tpm.create(bench.parent, templates.sealed_data(), test.data)
    with bench.tpm.flushing(bench.tpm.load(bench.parent, blob)) as sealed:
        yield lambda: bench.tpm.call(test.code, authorized=[sealed])


def quote(bench: Workbench, test: Test) -> Iterator[Step]:
    parameters = _NONCE + templates.signing_scheme(test.get("scheme")) + pcr_selection(test)
    with bench.key(test) as key:
        yield lambda: bench.tpm.call(test.code, parameters, authorized=[key])


def certify(bench: Workbench, test: Test) -> Iterator[Step]:
    parameters = _NONCE + templates.signing_scheme(test.get("scheme"))
    with bench.key(test) as key:
        yield lambda: bench.tpm.call(test.code, parameters, authorized=[bench.parent, key])

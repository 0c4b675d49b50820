"""Timed TPMs for other projects' tests. docs/pytest.md is the manual.

pytest loads this in every suite of the environment, so it imports the rest only inside a fixture.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pytest

from swtpm_timing.errors import Error

if TYPE_CHECKING:
    from swtpm_timing.testing import Request, TimedTpm, TimedVm, Traced
    from swtpm_timing.virt.lab import Lab

_DEFAULT_PROFILE = "infineon-slb9670"
_COUNT, _CHARGED = "tpm_commands", "tpm_charged_ms"
_LOW, _HIGH = "tpm_charged_low_ms", "tpm_charged_high_ms"
_SHOWN = 10


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("swtpm-timing")
    group.addoption(
        "--tpm-profile",
        action="append",
        metavar="NAME|FILE",
        help="The chip of timed_tpm and timed_vm, where no marker names one. Repeat it to run"
        f" each test on several. Default: {_DEFAULT_PROFILE}, in account mode.",
    )
    group.addoption(
        "--tpm-option",
        action="append",
        metavar="KEY=VALUE",
        help="An option of `swtpm-timing run`, such as seed or mode, where no marker sets it.",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "tpm_profile(*names, tpm_version, resource_manager, blank, **options): the chips on which"
        " a test with timed_tpm or timed_vm runs",
        "tpm_guest(files, packages, playbook, prepare, image, **more): what timed_vm holds, by"
        " the keys of a study",
    ):
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "timed_tpm_request" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("tpm_profile")
        names = (marker and marker.args) or metafunc.config.getoption("tpm_profile")
        if names:
            unique = list(dict.fromkeys(map(str, names)))
            metafunc.parametrize("timed_tpm_request", unique, indirect=True)


@pytest.fixture
def timed_tpm_request(request: pytest.FixtureRequest) -> "Request":
    """The profile, options and TPM version that the marker and the command line ask for."""
    from swtpm_timing import testing

    pairs = (one.partition("=") for one in request.config.getoption("tpm_option") or ())
    settings = {key.strip(): value for key, _, value in pairs} | _named(request, "tpm_profile")
    marker = request.node.get_closest_marker("tpm_profile")
    folder = request.path.parent if marker and marker.args else request.config.invocation_params.dir
    if not hasattr(request, "param"):
        settings.setdefault("mode", "account")
    with _without_traceback():
        return testing.Request.of(getattr(request, "param", _DEFAULT_PROFILE), settings, folder)


@pytest.fixture
def timed_tpm(
    timed_tpm_request: "Request", request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator["TimedTpm"]:
    """A new swtpm that takes as long as the chip, with its `tcti` and its `trace`."""
    from swtpm_timing import testing

    with _without_traceback(), testing.tpm(timed_tpm_request) as tpm:
        for variable, value in tpm.variables().items():
            monkeypatch.setenv(variable, value)
        yield tpm
        _record(request, tpm)


@pytest.fixture(scope="session")
def timed_vm_lab() -> Iterator["Lab"]:
    """The private libvirtd in which each timed_vm runs."""
    from swtpm_timing.virt.lab import temporary_lab

    with _without_traceback(), temporary_lab() as lab:
        yield lab


@pytest.fixture
def timed_vm(
    timed_tpm_request: "Request", timed_vm_lab: "Lab", request: pytest.FixtureRequest
) -> Iterator["TimedVm"]:
    """A Debian VM whose TPM takes as long as the chip, with `run` and its `trace`."""
    from swtpm_timing import testing

    settings = _named(request, "tpm_guest")
    with (
        _without_traceback(),
        testing.vm(timed_vm_lab, timed_tpm_request, settings, request.path) as vm,
    ):
        yield vm
        _record(request, vm)


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    rows = [
        (
            properties[_CHARGED],
            properties[_COUNT],
            report.nodeid,
            properties[_LOW],
            properties[_HIGH],
        )
        for reports in terminalreporter.stats.values()
        for report in reports
        if getattr(report, "when", None) == "teardown"
        if _CHARGED in (properties := dict(report.user_properties)) and properties[_CHARGED]
    ]
    if rows:
        from swtpm_timing.traces.ranges import shown

        terminalreporter.section("TPM time charged")
        for charged_ms, count, test, low_ms, high_ms in sorted(rows, reverse=True)[:_SHOWN]:
            real = f"(real chip: {shown(low_ms, high_ms)} ms)"
            terminalreporter.line(f"{charged_ms:12.1f} ms {count:6} commands  {test}  {real}")


def _named(request: pytest.FixtureRequest, marker: str) -> dict[str, Any]:
    """Merge the markers' keywords. A test's own win over its class's and its module's."""
    marks = reversed(list(request.node.iter_markers(marker)))
    return {key: value for mark in marks for key, value in mark.kwargs.items()}


def _record(request: pytest.FixtureRequest, traced: "Traced") -> None:
    summary = traced.summary()
    request.node.user_properties += [(_COUNT, summary.count), (_CHARGED, summary.charged_ms)]
    request.node.user_properties += [
        (_LOW, summary.charged_low_ms),
        (_HIGH, summary.charged_high_ms),
    ]


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise pytest.fail.Exception(f"swtpm-timing: {error}", pytrace=False) from None

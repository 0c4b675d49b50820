import pytest

from swtpm_timing.errors import Error
from swtpm_timing.guests.guest import virsh
from swtpm_timing.scenarios import definition, runner

pytestmark = pytest.mark.vm

CODE = """
def main(run):
    run.guest.run("echo last words >/dev/console")
    with run.phase("trouble"):
        run.guest.timeout_s = {timeout_s}
        {statement}
"""


@pytest.mark.parametrize(
    ("statement", "timeout_s", "cause"),
    [
        ("run.guest.run('echo no $((6*7)) >&2; exit 3')", 120, r"status 3\n +no 42"),
        ("run.guest.run('echo c >/proc/sysrq-trigger')", 3, "did not end within 3 s"),
        ("run.guests['nobody']", 120, r"KeyError: 'nobody' \(.*scenario.py, line 6\)"),
    ],
)
def test_a_failure_names_its_step_and_leaves_no_vm(
    lab, own_scenario, tmp_path, statement, timeout_s, cause
):
    folder = own_scenario(CODE.format(statement=statement, timeout_s=timeout_s))
    plan = runner.plan(definition.find(str(folder)))
    with pytest.raises(Error, match=f"(?s)failed in phase trouble: .*{cause}.*console of"):
        runner.execute(lab, plan, keep=tmp_path / "kept")
    assert "last words" in (tmp_path / "kept/guest.console.log").read_text()
    assert "sealed-storage" not in virsh(lab.uri, "list", "--all", "--name")

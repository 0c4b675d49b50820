"""Runs playbooks with the project's roles. As a program: VARIABLES-AS-JSON PLAYBOOK..."""

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import ansible_runner

from swtpm_timing._support import paths
from swtpm_timing._support.messages import tail
from swtpm_timing.errors import Error

FOLDER = paths.DATA / "ansible"


def play(playbooks: Sequence[Path], variables: Mapping[str, object]) -> int:
    """Apply playbooks to the host that `variables` describe; return how many tasks changed it."""
    with tempfile.TemporaryDirectory(prefix="swtpm-timing-ansible-") as private:
        runner = ansible_runner.run(
            private_data_dir=private,
            playbook=[{"import_playbook": str(path)} for path in playbooks],
            inventory={"all": {"hosts": {"guest": dict(variables)}}},
            envvars={
                "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
                "LC_ALL": "C.UTF-8",
                "ANSIBLE_CONNECTION_PLUGINS": str(FOLDER / "connection_plugins"),
                "ANSIBLE_HOME": private,
                "ANSIBLE_HOST_PATTERN_MISMATCH": "error",
                "ANSIBLE_NOCOLOR": "1",
                "ANSIBLE_PIPELINING": "1",
                "ANSIBLE_PYTHON_INTERPRETER": "/usr/bin/python3",
                "ANSIBLE_ROLES_PATH": str(FOLDER / "roles"),
            },
            quiet=True,
            # Without one, ansible-runner takes over this process's signal handlers.
            cancel_callback=lambda: False,
        )
        if runner.rc:
            with runner.stdout as output:
                raise Error(f"Ansible failed:\n{tail(output.read())}")
        return int(runner.stats["changed"].get("guest", 0))


if __name__ == "__main__":
    try:
        play([Path(name) for name in sys.argv[2:]], json.loads(sys.argv[1]))
    except Error as error:
        sys.exit(str(error))

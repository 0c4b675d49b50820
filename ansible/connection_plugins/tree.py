"""Lets Ansible provision an unpacked image at the host's speed, without booting it."""

import shlex

from ansible.plugins.connection import local

DOCUMENTATION = """
name: tree
short_description: Run tasks in a chroot
description: The host's address is the path of a root file system.
extends_documentation_fragment: [connection_pipelining]
"""


class Connection(local.Connection):
    transport = "tree"

    def exec_command(self, cmd, in_data=None, sudoable=True):
        root = self._play_context.remote_addr
        enter = ["unshare", "--mount-proc", f"--root={root}", "env", "--ignore-environment"]
        environment = ["HOME=/root", "LANG=C.UTF-8", "PATH=/usr/sbin:/usr/bin"]
        command = shlex.join([*enter, *environment, "/bin/sh", "-c", cmd])
        return super().exec_command(command, in_data, sudoable=False)

    def put_file(self, in_path, out_path):
        super().put_file(in_path, self._play_context.remote_addr + out_path)

    def fetch_file(self, in_path, out_path):
        super().put_file(self._play_context.remote_addr + in_path, out_path)

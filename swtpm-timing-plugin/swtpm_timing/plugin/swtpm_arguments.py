"""Reads what a timed swtpm's own command line says about it."""

import os
import pwd
import re
from collections.abc import Sequence

from swtpm_timing._support.accounts import Account
from swtpm_timing.errors import InputError

# Every spelling that swtpm's getopt_long() takes. -d and -t have no value, so -r may follow them.
_RUNAS = re.compile(r"(?:-[dt]*r|--ru(?:n|na|nas)?(?:=|$))(.*)", re.DOTALL)


def tpm_version(arguments: Sequence[str]) -> str:
    return "2.0" if "--tpm2" in arguments else "1.2"


def runs_as(arguments: Sequence[str]) -> Account | None:
    """Return the account to which `--runas` takes swtpm from root, if it does."""
    name = None
    for argument, following in zip(arguments, [*arguments[1:], None], strict=False):
        if option := _RUNAS.fullmatch(argument):
            name = option[1] or following
    if name is None or os.geteuid() != 0:
        return None
    if name.isdecimal():
        return Account(int(name), int(name))
    try:
        return Account.of(pwd.getpwnam(name))
    except KeyError:
        raise InputError(f"--runas names the account {name!r}, which does not exist") from None

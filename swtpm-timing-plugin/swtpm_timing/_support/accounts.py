"""The accounts under which swtpm runs."""

import os
import pwd
from typing import NamedTuple


class Account(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...] = ()

    @classmethod
    def of(cls, entry: pwd.struct_passwd) -> "Account":
        return cls(entry.pw_uid, entry.pw_gid, tuple(os.getgrouplist(entry.pw_name, entry.pw_gid)))

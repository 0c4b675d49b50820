"""A TPM for programs on this host, as a Linux machine has one. It needs no root."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from swtpm_timing import profiles
from swtpm_timing._support import paths
from swtpm_timing.errors import Error
from swtpm_timing.launch.settings import Settings
from swtpm_timing.machine import firmware, supervision
from swtpm_timing.machine.linux_devices import BARE, MANAGED, Devices
from swtpm_timing.machine.resource_manager import Bus, Descriptor, ResourceManager
from swtpm_timing.tpm import swtpm

TCTI_VARIABLES = ("TPM2TOOLS_TCTI", "TPM2OPENSSL_TCTI", "TPM2_PKCS11_TCTI")

_LIBRARIES = ("libtss2-tcti-default.so", "libtss2-tcti-device.so.0", "libtss2-tcti-device.so")
_MAX_FOLDER_BYTES = 90  # A socket's whole path has at most 107.


def tcti_variables(device: str | Path) -> dict[str, str]:
    return dict.fromkeys((*TCTI_VARIABLES, "SYSTEMD_TPM2_DEVICE", "TCTI"), f"device:{device}")


def device_variables(name: str = MANAGED) -> dict[str, str]:
    """Return what leads tpm2-tss and IBM's TSS to a device, whatever else the host prefers."""
    ibm = {"TPM_INTERFACE_TYPE": "dev", "TPM_DEVICE": f"/dev/{name}"}
    # An outer `timed_tpm` has put a library on this path, which would lead to its own TPM.
    search = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    kept = [one for one in search if Path(one, _LIBRARIES[0]).resolve() != paths.TCTI_LIBRARY]
    loader = {"LD_LIBRARY_PATH": os.pathsep.join(kept)} if kept != search else {}
    return tcti_variables(f"/dev/{name}") | ibm | loader


class Machine(ExitStack):
    """A running TPM, with its files in the empty `folder`. Closing this ends it.

    With `state`, the TPM lives on in that folder. Without a profile it is a stock swtpm. Firmware
    boots with it if `settings.start` is "machine". Only programs' commands are charged and traced.
    """

    def __init__(
        self,
        folder: Path,
        profile: profiles.Profile | None,
        settings: Settings,
        trace: Path | None,
        state: Path | None = None,
        tpm_version: str = "2.0",
    ) -> None:
        super().__init__()
        if len(os.fsencode(folder)) > _MAX_FOLDER_BYTES:
            raise Error(f"the path {folder} is too long for a socket: set a shorter TMPDIR")
        self.folder, self.tpm_version = folder, tpm_version
        self._kept = (state or folder).absolute()
        self._devices: Devices | None = None
        variables = {"SWTPM_TIMING_UNTIMED": str(folder / "untimed")}
        if state:
            state.mkdir(0o700, parents=True, exist_ok=True)
            (folder / "state").symlink_to(self._kept)
            variables["SWTPM_TIMING_SHUT_DOWN"] = "1"
            if not firmware.open_state(state, blank=settings.start != "machine"):
                settings = replace(settings, start="blank")
        self._boots = settings.start == "machine"
        if not profile:  # The plugin makes the certificates, and stock swtpm opens the result.
            with swtpm.in_folder(folder, tpm_version, profiles.find("instant"), settings, None):
                pass
        with ExitStack() as stack, self.untimed():
            self.swtpm = stack.enter_context(
                swtpm.in_folder(folder, tpm_version, profile, settings, trace, variables=variables)
            )
            with closing(self.swtpm.connection) as first:
                log = firmware.boot(first, tpm_version) if self._boots else b""
            supervision.write_sysfs(folder, tpm_version, log)
            bus = Bus(self.swtpm.data_socket)
            stack.callback(bus.end)
            manager = ResourceManager(bus, tpm_version)
            names = (BARE, MANAGED) if tpm_version == "2.0" else (BARE,)
            self._devices = stack.enter_context(
                Devices(folder, names, lambda name: Descriptor(manager, is_managed=name == MANAGED))
            )
            for name in _LIBRARIES:
                (folder / name).symlink_to(paths.TCTI_LIBRARY)
            # Ending swtpm first cuts short a command for which nobody waits any more.
            stack.callback(self.swtpm.stop)
            self.push(stack.pop_all())

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Give the block's commands no fault, no charge and no line in the trace."""
        self.settle()
        (self.folder / "untimed").touch()
        try:
            yield
            self.settle()
        finally:
            (self.folder / "untimed").unlink()

    def settle(self) -> None:
        """Return when the trace has all the commands of the programs that have ended."""
        if self._devices:
            self._devices.settle()

    def command(self, program: Sequence[str]) -> list[str]:
        """Return a command line that runs `program` on this machine. Give it `variables`."""
        if supervision.obstacle():
            return list(program)
        return supervision.command(self.folder, supervision.FILES, program)

    @cached_property
    def variables(self) -> dict[str, str]:
        """The environment variables for `command`. On a TPM 1.2, this starts tcsd."""
        cause = supervision.obstacle()
        if self.tpm_version == "2.0" and not cause:
            return self._with_fapi(device_variables(), "supervised")
        if self.tpm_version == "2.0":
            warnings.warn(
                f"only programs that use tpm2-tss will find the TPM, since {cause}", stacklevel=2
            )
            return self.library_variables()
        if cause:
            raise Error(f"no program can be given a TPM 1.2 here, since {cause}")
        with self.untimed():
            daemon = supervision.tcsd(self.folder, self._kept / "trousers", is_owned=self._boots)
            port = self.enter_context(daemon)
        ours = {"TSS_TCSD_HOSTNAME": "127.0.0.1", "TSS_TCSD_PORT": str(port)}
        return device_variables(BARE) | (ours if port else {})

    @property
    def tcti(self) -> str:
        """Names the library by its path, so that it works in any process."""
        return f"{self.folder / _LIBRARIES[0]}:{self.folder / 'dev' / MANAGED}"

    def library_variables(self) -> dict[str, str]:
        """Return what leads tpm2-tss to this TPM in a program that is not supervised.

        Every program can parse the name `device`. If the library search path gets lost, tpm2-tss's
        own device TCTI fails on the socket, and so never reaches the host's TPM.
        """
        search = filter(None, [str(self.folder), os.environ.get("LD_LIBRARY_PATH")])
        ours = tcti_variables(self.folder / "dev" / MANAGED)
        return self._with_fapi(ours | {"LD_LIBRARY_PATH": os.pathsep.join(search)}, "library")

    def _with_fapi(self, variables: dict[str, str], name: str) -> dict[str, str]:
        (keystore := self._kept / "fapi").mkdir(0o700, exist_ok=True)
        settings = {
            "profile_name": "P_ECCP256SHA256",
            "profile_dir": "/etc/tpm2-tss/fapi-profiles/",
            **{f"{part}_dir": str(keystore / part) for part in ("user", "system", "log")},
            "tcti": self.tcti if name == "library" else variables["TCTI"],
            "system_pcrs": [],
            "ek_cert_less": "yes",
        }
        (file := self.folder / f"fapi-{name}.json").write_text(json.dumps(settings))
        return variables | {"TSS2_FAPICONF": str(file), "SWTPM_TIMING_EK_CA": str(paths.EK_CA)}

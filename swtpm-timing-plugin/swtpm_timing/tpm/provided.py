"""A TPM 2.0 for programs on this host, as a Linux machine has one. It needs no root."""

import functools
import json
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from swtpm_timing._support import paths, requirements
from swtpm_timing._support.stock import past_wrapper
from swtpm_timing.errors import Error
from swtpm_timing.plugin import launch
from swtpm_timing.plugin.settings import Settings
from swtpm_timing.profiles import Profile, abilities
from swtpm_timing.profiles.persona import Persona
from swtpm_timing.tpm import linux_devices, swtpm
from swtpm_timing.tpm.resource_manager import ResourceManager, command_attributes
from swtpm_timing.tpm.tpm2 import TAG_NO_SESSIONS, Tpm2
from swtpm_timing.tpm.wire import frame, u16

TCTI_VARIABLES = ("TPM2TOOLS_TCTI", "TPM2OPENSSL_TCTI", "TPM2_PKCS11_TCTI")

_LIBRARIES = ("libtss2-tcti-default.so", "libtss2-tcti-device.so.0", "libtss2-tcti-device.so")
_SHUTDOWN = frame(TAG_NO_SESSIONS, 0x145, u16(0))
_CMD_STORE_VOLATILE = 10
_VOLATILE_STATE = "tpm2-00.volatilestate"
_MAX_FOLDER_BYTES = 90  # A socket's whole path has at most 107.


class ProvidedTpm(ExitStack):
    """A running TPM, with its files in the empty `folder`. Closing this ends it.

    With `state`, the TPM lives on in that folder. Without a profile it is a stock swtpm.
    """

    def __init__(
        self,
        folder: Path,
        profile: Profile | None,
        settings: Settings,
        trace: Path | None,
        state: Path | None = None,
    ) -> None:
        super().__init__()
        requirements.require(requirements.TPM)
        if len(os.fsencode(folder)) > _MAX_FOLDER_BYTES:
            raise Error(f"the path {folder} is too long for a socket: set a shorter TMPDIR")
        self.folder = folder
        if state:
            state.mkdir(0o700, parents=True, exist_ok=True)
            (folder / "state").symlink_to(state.absolute())
        for name in _LIBRARIES:
            (folder / name).symlink_to(paths.TCTI_LIBRARY)
        self._configure_fapi((state or folder).absolute() / "fapi")
        attributes = _commands(profile.persona if profile and settings.persona else None)
        with ExitStack() as stack:
            self._swtpm = stack.enter_context(ExitStack())
            self.running = self._start(profile, settings, trace, has_started=False)
            self._manager = ResourceManager(self.running.connection, attributes)
            stack.enter_context(linux_devices.serving(folder, self._manager))
            # Ending swtpm first cuts short a command for which nobody waits any more.
            stack.callback(self._kill)
            self.push(stack.pop_all())

    @property
    def tcti(self) -> str:
        """Names the library by its path, so that it works without `variables`."""
        return f"{self.folder / _LIBRARIES[0]}:{self.folder / linux_devices.MANAGED}"

    def variables(self) -> dict[str, str]:
        """Return what leads programs to this TPM.

        Every program can parse the name `device`. If the library search path gets lost, tpm2-tss's
        own device TCTI fails on the socket, and so never reaches the host's TPM.
        """
        device = f"device:{self.folder / linux_devices.MANAGED}"
        search = filter(None, [str(self.folder), os.environ.get("LD_LIBRARY_PATH")])
        return {
            **dict.fromkeys((*TCTI_VARIABLES, "SYSTEMD_TPM2_DEVICE", "TCTI"), device),
            "TSS2_FAPICONF": str(self.folder / "fapi-config.json"),
            "LD_LIBRARY_PATH": os.pathsep.join(search),
        }

    def settle(self) -> None:
        """Return when the trace has all the commands of the programs that have ended."""
        linux_devices.settle(self.folder)

    def shut_down(self) -> None:
        """Send TPM2_Shutdown, as Linux does. Without it, a TPM counts a failed password."""
        with suppress(OSError):
            linux_devices.transmit(self.folder, _SHUTDOWN)

    def resume_as(self, profile: Profile | None, settings: Settings, trace: Path | None) -> None:
        """Go on under other settings, as a saved VM does. No command may be under way."""
        self.settle()
        if swtpm.control(self.running.control_socket, _CMD_STORE_VOLATILE) != bytes(4):
            raise Error("swtpm did not store its state")
        self._swtpm.close()
        self.running = self._start(profile, settings, trace, has_started=True)
        (self.running.state / _VOLATILE_STATE).unlink()
        self._manager.connection = self.running.connection

    def _start(
        self, profile: Profile | None, settings: Settings, trace: Path | None, *, has_started: bool
    ) -> swtpm.Swtpm:
        program, environment = [past_wrapper("swtpm")], None
        if profile:
            store = launch.in_folder(self.folder)
            environment = launch.environment(profile, settings, [*program, "--tpm2"], store, trace)
        serving = swtpm.serving(
            program, "2.0", self.folder, environment, own_session=True, has_started=has_started
        )
        return self._swtpm.enter_context(serving)

    def _kill(self) -> None:
        self.running.process.kill()

    def _configure_fapi(self, keystore: Path) -> None:
        settings = {
            "profile_name": "P_ECCP256SHA256",
            "profile_dir": "/etc/tpm2-tss/fapi-profiles/",
            **{f"{name}_dir": str(keystore / name) for name in ("user", "system", "log")},
            "tcti": self.tcti,
            "system_pcrs": [],
            "ek_cert_less": "yes",
        }
        (self.folder / "fapi-config.json").write_text(json.dumps(settings))


def _commands(persona: Persona | None) -> dict[int, int]:
    return {
        code: word
        for code, word in _stock_commands().items()
        if not persona or persona.has("commands", abilities.name_of("commands", code)) is not False
    }


@functools.cache
def _stock_commands() -> dict[int, int]:
    """Linux asks for this list as it boots. Another swtpm answers, so that no fault is used up."""
    with swtpm.started("2.0", in_memory=True) as stock:
        return command_attributes(Tpm2(stock.connection))

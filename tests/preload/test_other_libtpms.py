"""The plugin refuses a libtpms whose work it cannot see: it never under-charges in silence."""

import subprocess
from contextlib import contextmanager

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from fixtures.cli import cli
from fixtures.libtpms import libtpms_with
from swtpm_timing import profiles
from swtpm_timing._support import paths
from swtpm_timing.errors import Error
from swtpm_timing.launch import preloading
from swtpm_timing.tpm import swtpm, tpm2
from swtpm_timing.tpm.tpm2 import EMPTY, NO_TICKET, NULL_HIERARCHY, Code, Tpm2, sized
from swtpm_timing.tpm.tpm12 import Tpm12
from swtpm_timing.tpm.wire import TpmError, u32
from tools.bench.common import GET_RANDOM

# Imports all that a libtpms must and calls none of it: the real one, behind it, does the work.
FRONT = """
#include <dlfcn.h>
extern char SHA256_Update, EVP_EncryptUpdate, EVP_PKEY_sign, EVP_PKEY_decrypt, EVP_PKEY_generate,
    BN_mod_exp, ECDSA_do_sign, EC_POINT_mul;
void *imports[] = {&SHA256_Update, &EVP_EncryptUpdate, &EVP_PKEY_sign, &EVP_PKEY_decrypt,
                   &EVP_PKEY_generate, &BN_mod_exp, &ECDSA_do_sign, &EC_POINT_mul};
int TPMLIB_Process(void *a, void *b, void *c, void *d, unsigned e)
{
    return ((typeof(&TPMLIB_Process))dlsym(RTLD_NEXT, "TPMLIB_Process"))(a, b, c, d, e);
}
"""


def library(path, source, *flags):
    command = ["gcc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-xc", "-", *flags, "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def behind_the_plugin(monkeypatch, other):
    monkeypatch.setattr(paths, "PRELOAD_LIBRARY", f"{paths.PRELOAD_LIBRARY}:{other}")


@pytest.mark.parametrize(
    ("function", "replacement", "cause"),
    [
        ("EVP_PKEY_verify", "EVP_PKEY_derive", "calls EVP_PKEY_derive, which the plugin does not"),
        ("ECDSA_do_sign", "ECDSA_SIG_new", "does not call OpenSSL's ECDSA_do_sign for ECDSA"),
    ],
)
def test_run_names_the_function(tmp_path, monkeypatch, function, replacement, cause):
    changed = libtpms_with(tmp_path, function, replacement)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    message = cli("run", "--profile", "instant", "--", "swtpm", "socket", status=1).stderr
    assert message.startswith(f"swtpm-timing: cannot see the work of {changed}: it {cause}")


def test_the_plugin_refuses_even_if_nobody_has_probed(tmp_path):
    libtpms_with(tmp_path, "EVP_PKEY_verify", "EVP_PKEY_derive")
    environment = preloading.environment() | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(["swtpm", "socket"], env=environment, capture_output=True, check=False)
    assert done.returncode == 2
    assert b"it calls EVP_PKEY_derive" in done.stderr


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("void TPMLIB_Process(void) {}", "does not call OpenSSL's SHA256_Update for hashes"),
        (
            "extern void SHA1_End(void) __attribute__((weak));"
            "void TPMLIB_Process(void) { SHA1_End(); }",
            "it calls SHA1_End",
        ),
        (f"{FRONT} void OpenSSL_version(void) {{}}", "another OpenSSL than the plugin's"),
    ],
    ids=["static OpenSSL", "FreeBL", "another OpenSSL"],
)
def test_other_cryptography_is_refused(tmp_path, monkeypatch, source, cause):
    # Under another name, so that the plugin's own calls still go to the real OpenSSL.
    (tmp_path / "versions").write_text("OTHER { global: *; };")
    flags = f"-Wl,--version-script={tmp_path}/versions"
    behind_the_plugin(monkeypatch, library(tmp_path / "other.so", source, flags))
    with pytest.raises(Error, match=cause):
        preloading.probe("swtpm")


def test_a_library_that_takes_the_calls_first_is_noticed(tmp_path, monkeypatch):
    ahead = library(tmp_path / "ahead.so", "void EC_POINT_mul(void) {}")
    monkeypatch.setenv("LD_PRELOAD", str(ahead))
    with pytest.raises(Error, match="it calls EC_POINT_mul"):
        preloading.probe("swtpm")


@pytest.fixture
def unseen(tmp_path, monkeypatch):
    """Start a swtpm that passes the check of imports, and whose work the meter then misses."""
    front = library(tmp_path / "front.so", FRONT, "-Wl,--no-as-needed", "-lcrypto")
    behind_the_plugin(monkeypatch, front)

    @contextmanager
    def start(version, command, **more):
        with swtpm.started(version, profiles.find("instant"), **more) as running:
            yield running
            assert f"failed {command}, which would have" in (running.folder / "log").read_text()
            assert [record.command for record in running.records() if record.rc] == [command]

    return start


@pytest.mark.parametrize("key", ["RSA-1024", "ECC-NIST_P256"])
def test_a_key_that_was_made_out_of_sight_fails_the_command(unseen, key):
    with unseen("2.0", "TPM2_CreatePrimary") as running:
        with pytest.raises(TpmError) as failure:
            Tpm2(running.connection).create_primary(tpm2.storage(key))
        assert failure.value.rc == 0x101
        assert len(running.connection.transmit(GET_RANDOM)) == 44


def test_a_signature_that_was_made_out_of_sight_fails_the_command(unseen):
    parameters = sized(bytes(32)) + tpm2.signing_scheme("ECDSA") + NO_TICKET
    with unseen("2.0", "TPM2_Sign") as running:
        tpm = Tpm2(running.connection)
        key = load_own_key(tpm)
        with pytest.raises(TpmError):
            tpm.call(Code.Sign, parameters, authorized=[key])


def load_own_key(tpm):
    key = ec.derive_private_key(7, ec.SECP256R1()).public_key().public_numbers()
    public = tpm2.ordinary("ECC-NIST_P256")[:-4]
    public += sized(key.x.to_bytes(32)) + sized(key.y.to_bytes(32))
    private = tpm2.algorithm("ECC") + EMPTY + EMPTY + sized((7).to_bytes(32))
    parameters = sized(private) + sized(public) + u32(NULL_HIERARCHY)
    return tpm.call(Code.LoadExternal, parameters).number(4)


def test_sealing_out_of_sight_fails_the_command(unseen, owned):
    with unseen("1.2", "TPM_Seal", state=owned.state) as running:
        tpm = Tpm12(running.connection)
        with pytest.raises(TpmError) as failure:
            tpm.seal(tpm.srk, b"data")
        assert failure.value.rc == 9

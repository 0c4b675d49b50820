"""`profiles import`, on what is not quite a run of tpm2-algtest. The figures are invented."""

from fixtures.cli import cli
from swtpm_timing import profiles
from swtpm_timing.measuring import algtest
from swtpm_timing.measuring.workloads import Test

BENCHMARK = """\
$ ./examples/bench/bench
TPM2 Benchmark using Wrapper API's
Mfg IFX (1), Vendor SLB0000, Fw 1.2 (0x3), FIPS 140-2 1, CC-EAL4 0
RNG                 16 KB took 1.000 seconds,   15.625 KB/s
Benchmark symmetric AES-128-CBC-enc not supported!
AES-128-CFB-enc     80 KB took 1.000 seconds,   80.000 KB/s
SHA256             100 KB took 1.000 seconds,  100.000 KB/s
RSA     2048 key gen       10 ops took 20.000 sec, avg 2000.000 ms, 0.500 ops/sec
RSA     2048 Public       100 ops took 1.000 sec, avg 10.000 ms, 100.000 ops/sec
RSA     2048 Private       10 ops took 1.000 sec, avg 100.000 ms, 10.000 ops/sec
RSA     2048 Priv OAEP     10 ops took 1.100 sec, avg 110.000 ms, 9.091 ops/sec
ECC      256 key gen        5 ops took 1.000 sec, avg 200.000 ms, 5.000 ops/sec
ECDSA    256 sign          20 ops took 1.000 sec, avg 50.000 ms, 20.000 ops/sec
"""


def imported(folder, text, status=0):
    (folder / "in.txt").write_bytes(text.encode())
    return cli("profiles", "import", folder / "in.txt", "-o", folder / "out.toml", status=status)


def test_wolftpms_benchmark_gives_a_profile_whose_primary_keys_have_no_pool(tmp_path):
    imported(tmp_path, "\ufeff" + BENCHMARK.replace("\n", "\r\n"))
    found = profiles.load(tmp_path / "out.toml")
    assert (found.vendor, found.model, found.firmware) == ("Infineon", "SLB0000", "1.2")
    times = {key: time.cost.time_ms for key, time in found.commands.items()}
    assert (times["TPM2_GetRandom", ""], times["TPM2_Sign", "p256:ecdsa"]) == (2, 50)
    assert times["TPM2_SequenceUpdate", "sha256"] == 10
    assert times["TPM2_Create", "p256"] < 200
    assert found.costs["rsa_derive_2048"].time_ms > 3 * found.costs["rsa_keygen_2048"].time_ms


def test_one_line_of_it_is_enough_and_two_runs_are_refused(tmp_path):
    assert "given twice" in imported(tmp_path, BENCHMARK * 2, status=2).stderr
    assert "marked assumed" in imported(tmp_path, BENCHMARK.splitlines()[-1]).stderr
    signature = profiles.load(tmp_path / "out.toml").commands["TPM2_Sign", "p256:ecdsa"].cost
    assert (signature.time_ms, signature.basis) == (50, "measured")


def test_the_output_of_tpm2_getcap_is_sent_to_profiles_match(tmp_path):
    text = "TPM2_PT_MANUFACTURER:\n  raw: 0x49465800\n"
    assert "profiles match" in imported(tmp_path, text, status=2).stderr


def test_a_nuvotons_model_is_plain_and_its_ecdh_counts_once(tmp_path):
    figures = (
        "  operation stats (ms/op):\n    avg op: 90.00\n    min op: 89.00\n    max op: 91.00\n"
        "  operation info:\n    total iterations: 1\n    successful: 1\n    failed: 0\n"
        "    error: None\n"
    )
    (tmp_path / "performance.yaml").write_text(
        'Manufacturer: "NTC"\nVendor string: "NPCT75x\\"!\\"8rls"\n'
        f"TPM2_ECDH:\n- key parameters: ZGen 0x0003\n{figures}"
        f"TPM2_ECDH_ZGen:\n- key parameters: 0x0003\n{figures}"
    )
    run = algtest.read(tmp_path / "performance.yaml")
    assert (run.chip.model, run.unknown) == ("NPCT75x", [])
    assert list(run.results) == [Test.named("ECDH_ZGen key=ECC-NIST_P256")]

from swtpm_timing.measuring.workloads import CATALOGUE, Test, metered

NOT_IN_EVERY_LIBTPMS = ("AES-192", "SM4", "SHA3_", "SM3")
SLOW_TO_MAKE = "RSA-3072"


def test_every_test_runs_and_is_metered_as_its_own_command():
    tests = [test for test in CATALOGUE if SLOW_TO_MAKE not in test.parameters]
    works = metered([*tests, Test("TPM2_Create", "key=AES-0"), Test("TPM2_Create", "key=DES-X")])
    assert works.keys() <= set(tests)
    for test in tests:
        if not any(name in test.parameters for name in NOT_IN_EVERY_LIBTPMS):
            assert (works[test].command, works[test].rc) == (test.command, 0)
    signature = works[Test("TPM2_Sign", "key=RSA-2048;scheme=RSASSA;bytes=32")]
    assert (signature.variant, signature.ops) == ("rsa2048:rsassa", {"rsa_sign_2048": 1})

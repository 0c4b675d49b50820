"""What the meter sees of the real libtpms."""

import hashlib
import itertools
import json
import math
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from fixtures.tpms import exercise_tpm2, send_paper_commands, tpm2_tools
from swtpm_timing import profiles
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm, tpm2
from swtpm_timing.tpm import tpm2 as templates
from swtpm_timing.tpm.tpm2 import EMPTY, NO_TICKET, NULL_HIERARCHY, Code, Tpm2
from swtpm_timing.tpm.tpm12 import Session, Tpm12, sized
from swtpm_timing.tpm.wire import TpmError, frame, u16, u32

ACCOUNT = Options(mode="account")


@pytest.fixture
def infineon(owned):
    with swtpm.started("1.2", profiles.find("infineon-1.2"), ACCOUNT, state=owned.state) as tpm:
        yield tpm


def test_the_work_is_that_of_the_papers_formulas(infineon, owned):
    for _ in range(2):  # the first audited command after start-up also writes the audit counter
        send_paper_commands(Tpm12(infineon.connection), owned.material)
    seen = {r.command: (r.in_bytes, r.out_bytes, r.ops) for r in infineon.records()}
    sign, encrypt, decrypt = ({f"rsa_{op}_2048": 1} for op in ("sign", "encrypt", "decrypt"))
    for command, in_bytes, out_bytes, rsa, hashed_bytes in [
        ("TPM_Seal", 98, 319, encrypt, 2240),
        ("TPM_UnBind", 319, 66, decrypt, 2112),
        ("TPM_Sign", 83, 311, sign, 1024),
        ("TPM_Quote", 84, 800, sign, 2048),
        ("TPM_Unseal", 372, 107, decrypt, 2816),
        ("TPM_AuthorizeMigrationKey", 341, 357, {}, 1664 + 128),
        ("TPM_CreateMigrationBlob", 672, 554, decrypt | encrypt, 5696 + 128),
        ("TPM_ChangeAuth", 388, 352, decrypt | encrypt, 4160),
    ]:
        assert seen[command] == (in_bytes, out_bytes, {"sha1_block": hashed_bytes // 64, **rsa})


def test_a_command_that_fails_pays_for_the_work_it_did(infineon, owned):
    tpm = Tpm12(infineon.connection)
    with pytest.raises(TpmError):  # the blob's own secret is known only once it is decrypted
        tpm.unseal(tpm.srk, owned.material.sealed, secret=b"x" * 20)
    with pytest.raises(TpmError):  # a storage key does not sign
        tpm.sign(tpm.srk, bytes(20))
    late, early = (record for record in infineon.records() if record.rc)
    assert 323 < late.charged_ms < 325
    assert 19 < early.charged_ms < 20


def test_hashing_the_stored_state_is_not_charged(infineon):
    tpm = Tpm12(infineon.connection)
    owner = tpm.osap()
    counter = tpm.call(0xDC, owner.hide(bytes(20)) + b"name", sessions=[owner]).take(4)
    tpm.call(0xDD, counter, sessions=[tpm.oiap()])
    increment = infineon.records()[-1]
    assert increment.ops == {"nv_write": 1, "sha1_block": 12}
    assert (increment.charged_ms, increment.basis) == (509, "measured")


def test_a_correction_holds_inside_a_transport_session(infineon):
    tpm = Tpm12(infineon.connection)
    unencrypted = u16(0x1E) + u32(0) + u32(7) + u16(1) + sized(bytes(20))
    reply = tpm.call(0xE6, unencrypted, [0x40000003])
    assert infineon.records()[-1].charged_ms == pytest.approx(137, abs=0.1)
    transport = Session(reply.number(4), reply.rest[-20:], bytes(20), bytes(20))
    for ordinal, parameters in [(0xA0, b""), (0xA1, sized(bytes(1024)))]:
        wrapped = frame(0xC1, ordinal, parameters)
        inner = hashlib.sha1(u32(ordinal) + parameters).digest()
        proof = transport.authorize(
            hashlib.sha1(u32(0xE7) + u32(len(wrapped)) + inner).digest(), True
        )
        response = infineon.connection.transmit(frame(0xC2, 0xE7, sized(wrapped) + proof))
        transport = replace(transport, nonce_even=response[-41:-21])
    update = infineon.records()[-1]
    assert (update.rc, update.variant, update.basis) == (0, "TPM_SHA1Update", "derived")
    assert update.charged_ms == pytest.approx(76.2, abs=0.5)


@pytest.mark.parametrize("chunk", [256, 2048])
def test_infineon_hashes_16_kib_in_1150_ms(infineon, chunk):
    tpm = Tpm12(infineon.connection)
    tpm.call(0xA0)
    for _ in range(16384 // chunk):
        tpm.call(0xA1, sized(bytes(chunk)))
    updates = [r.charged_ms for r in infineon.records() if r.command == "TPM_SHA1Update"]
    assert sum(updates) == pytest.approx(1150, abs=0.1)


@pytest.fixture(scope="module")
def twice():
    """The work of the same TPM 2.0 commands: on first use, and once everything has been tested."""
    with swtpm.started("2.0", profiles.find("instant")) as tpm:
        exercise_tpm2(tpm)
        first = tpm.records()[1:]
        exercise_tpm2(tpm)
        second = tpm.records()[1 + len(first) :]
    # The first use of a key under dictionary-attack protection is stored. libtpms 0.9 then has the
    # client try again.
    retry = 0x922
    return [
        [
            (r.command, r.variant, r.template, r.ops | {"nv_write": 0})
            for r in records
            if r.rc != retry
        ]
        for records in (first, second)
    ]


def test_first_use_self_tests_are_not_charged(twice):
    assert twice[0] == twice[1]


@pytest.mark.parametrize(
    ("command", "variant", "op", "count"),
    [
        ("TPM2_CreatePrimary", "rsa2048", "rsa_derive_2048", 1),
        ("TPM2_CreatePrimary", "p256", "ecc_keygen_p256", 1),
        ("TPM2_CreateLoaded", "rsa2048", "rsa_keygen_2048", 1),
        ("TPM2_Create", "sm2", "ecc_keygen_sm2", 1),
        ("TPM2_Sign", "rsa2048:rsassa", "rsa_sign_2048", 1),
        ("TPM2_Sign", "p384:ecdsa", "ecc_sign_p384", 1),
        ("TPM2_Sign", "p384:ecschnorr", "ecc_multiply_p384", 1),
        ("TPM2_VerifySignature", "rsa2048:rsapss", "rsa_verify_2048", 1),
        ("TPM2_VerifySignature", "p384:ecschnorr", "ecc_verify_p384", 1),
        ("TPM2_RSA_Encrypt", "rsa2048:rsaes", "rsa_encrypt_2048", 1),
        ("TPM2_RSA_Decrypt", "rsa2048:oaep", "rsa_decrypt_2048", 1),
        ("TPM2_ECDH_KeyGen", "p384", "ecc_multiply_p384", 2),
    ],
)
def test_public_key_work_of_tpm2(twice, command, variant, op, count):
    ops = next(ops for *name, _, ops in twice[0] if name == [command, variant])
    assert {name: n for name, n in ops.items() if name[:3] in ("rsa", "ecc")} == {op: count}


def test_swtpms_encryption_of_the_state_is_not_charged(tmp_path):
    (tmp_path / "key").write_text("00" * 32)
    seen = []
    for arguments in ([], ["--key", f"file={tmp_path}/key,mode=aes-256-cbc"]):
        with swtpm.started("2.0", profiles.find("instant"), arguments=arguments) as tpm:
            tpm2_tools(tpm, "nvdefine 1 -s 8")
            seen.append([r.ops for r in tpm.records() if r.command == "TPM2_NV_DefineSpace"])
    assert seen[0] == seen[1]
    assert seen[0][0]["nv_write"] == 1


def test_a_trace_holds_no_payload(infineon):
    tpm = Tpm12(infineon.connection)
    secret = b"correct horse"
    assert tpm.unseal(tpm.srk, tpm.seal(tpm.srk, secret)) == secret
    infineon.connection.transmit(frame(0xC1, int.from_bytes(b'"\\\n\xff'), secret))
    text = infineon.trace.path.read_text()
    assert secret.decode() not in text
    assert secret.hex() not in text
    assert json.loads(text.splitlines()[-1])["command"] == "TPM_0x225c0aff"
    assert infineon.trace.path.stat().st_mode & 0o777 == 0o600


RSA_TEST_MODULUS = bytes.fromhex("9112f5079d5f6b1c")  # its first bytes
ECC_KEY = templates.ordinary("ECC-NIST_P256")
HMAC_OF_GIVEN_KEY = templates.ordinary("HMAC-SHA256").replace(u32(0x40460), u32(0x40440))


def load_external(tpm, sensitive, public):
    parameters = tpm2.sized(sensitive) + tpm2.sized(public) + u32(NULL_HIERARCHY)
    return tpm.call(Code.LoadExternal, parameters).number(4)


def rsa_public(modulus):
    return templates.ordinary("RSA-2048")[:-2] + tpm2.sized(modulus)


def test_no_bytes_of_a_guests_pass_for_a_self_test():
    """Each of these begins as one of the reference implementation's test vectors does."""
    digest, keys = bytes.fromhex("78d5d4564361db97"), ("a0ed5c9ad24a2140", "271fa08bbdc5060e")
    pads = [bytes(b ^ pad for b in bytes.fromhex(key)) for key in keys for pad in (0x36, 0x5C)]
    scalar = bytes.fromhex("df8da4a388f67696")
    with swtpm.started("2.0", profiles.find("instant")) as running:
        tpm = Tpm2(running.connection)
        parent = tpm.create_primary(templates.storage("ECC-NIST_P256"))

        def ops_of(code, parameters, key=None, *, is_public=False):
            handles = {"handles" if is_public else "authorized": [key] if key else []}
            tpm.call(code, parameters, **handles)
            return running.records()[-1].ops

        def signed(start, scheme):
            with tpm.flushing(tpm.load(parent, tpm.create(parent, ECC_KEY))) as key:
                message = tpm2.sized(start.ljust(32, b"x")) + templates.signing_scheme(scheme)
                return ops_of(Code.Sign, message + NO_TICKET, key)

        def hashed(start):
            return ops_of(
                Code.Hash, tpm2.sized(start.ljust(1024)) + templates.SHA256 + u32(NULL_HIERARCHY)
            )

        def external(sensitive, public):
            return tpm.flushing(load_external(tpm, sensitive, public))

        def with_hmac_key(start):
            blob = tpm.create(parent, HMAC_OF_GIVEN_KEY, start.ljust(32, b"x"))
            with tpm.flushing(tpm.load(parent, blob)) as key:
                return ops_of(Code.HMAC, tpm2.sized(bytes(512)) + templates.SHA256, key)

        def encrypted(start):
            with external(b"", rsa_public(start.ljust(256, b"\1"))) as key:
                return ops_of(
                    Code.RSA_Encrypt, tpm2.sized(b"x") + templates.NULL + EMPTY, key, is_public=True
                )

        def agreed(start):
            secret = start.ljust(32, b"x")
            point = ec.derive_private_key(int.from_bytes(secret), ec.SECP256R1()).public_key()
            x, y = (
                tpm2.sized(n.to_bytes(32))
                for n in (point.public_numbers().x, point.public_numbers().y)
            )
            with external(
                u16(0x23) + EMPTY + EMPTY + tpm2.sized(secret), ECC_KEY[:-4] + x + y
            ) as key:
                return ops_of(Code.ECDH_ZGen, tpm2.sized(x + y), key)

        plain = b"\xc1rdinary"
        for scheme in ("ECDSA", "ECSCHNORR"):
            assert signed(digest, scheme) == signed(plain, scheme)
        assert [hashed(pad) for pad in pads] == [hashed(plain)] * 4
        assert [with_hmac_key(bytes.fromhex(key)) for key in keys] == [with_hmac_key(plain)] * 2
        assert encrypted(RSA_TEST_MODULUS) == encrypted(plain) == {"rsa_encrypt_2048": 1}
        assert agreed(scalar) == agreed(scalar) == agreed(plain) == {"ecc_multiply_p256": 1}


def rsa_key_beginning(start):
    """Returns the sensitive and public areas of a key whose modulus begins so."""

    def prime_from(number):
        small_factors = math.factorial(2000)
        sieved = (n for n in itertools.count(number) if math.gcd(n, small_factors) == 1)
        return next(n for n in sieved if n % 65537 != 1 and pow(2, n - 1, n) == 1)

    p = prime_from(0xD << 1020)
    modulus = p * prime_from(int.from_bytes(start.ljust(256, b"\1")) // p)
    sensitive = templates.algorithm("RSA") + EMPTY + EMPTY + tpm2.sized(p.to_bytes(128))
    return sensitive, rsa_public(modulus.to_bytes(256))


@pytest.fixture(scope="module")
def rsa_keys():
    return [rsa_key_beginning(start) for start in (RSA_TEST_MODULUS, b"\xa1rdinary")]


def sign_and_verify(tpm, key, scheme):
    digest = tpm2.sized(bytes(32))
    signed = tpm.call(Code.Sign, digest + scheme + NO_TICKET, authorized=[key])
    tpm.call(Code.VerifySignature, digest + signed.take(262), handles=[key])


def encrypt_and_decrypt(tpm, key, scheme):
    encrypted = tpm.call(Code.RSA_Encrypt, tpm2.sized(b"x") + scheme + EMPTY, handles=[key])
    tpm.call(Code.RSA_Decrypt, encrypted.take(258) + scheme + EMPTY, authorized=[key])


@pytest.mark.parametrize(
    ("use", "scheme", "ops"),
    [
        (sign_and_verify, templates.signing_scheme("RSASSA"), ("sign", "verify")),
        (sign_and_verify, templates.signing_scheme("RSAPSS"), ("sign", "verify")),
        (encrypt_and_decrypt, templates.NULL, ("encrypt", "decrypt")),
        (encrypt_and_decrypt, templates.algorithm("RSAES"), ("encrypt", "decrypt")),
        (
            encrypt_and_decrypt,
            templates.algorithm("OAEP") + templates.SHA256,
            ("encrypt", "decrypt"),
        ),
    ],
    ids=["rsassa", "rsapss", "null", "rsaes", "oaep"],
)
def test_a_key_like_the_rsa_tests_is_charged_right_after_that_test(rsa_keys, use, scheme, ops):
    seen = []
    for sensitive, public in rsa_keys:
        with swtpm.started("2.0", profiles.find("instant")) as running:
            tpm = Tpm2(running.connection)
            key = load_external(tpm, sensitive, public)
            for _ in range(2):
                use(tpm, key, scheme)
                seen.append([(r.variant, r.ops) for r in running.records() if r.rc == 0][-2:])
    assert seen == [seen[0]] * 4
    for (_, counted), op in zip(seen[0], ops, strict=True):
        assert {name: n for name, n in counted.items() if "rsa" in name} == {f"rsa_{op}_2048": 1}

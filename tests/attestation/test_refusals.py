from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given, settings
from hypothesis import strategies as st

from swtpm_timing import attestation
from swtpm_timing.attestation import structures
from swtpm_timing.errors import InputError, Refused

quick = settings(derandomize=True, deadline=None, max_examples=80)

# Where to damage some bytes, and how.
damages = st.tuples(
    st.integers(0, 9999), st.sampled_from([*(1 << n for n in range(8)), "cut", "add"])
)


def damaged(data, damage):
    place, how = damage[0] % len(data), damage[1]
    if how == "cut":
        return data[:place]
    if how == "add":
        return data[:place] + b"\1" + data[place:]
    return data[:place] + bytes([data[place] ^ how]) + data[place + 1 :]


def check_quote(enrolled, **changes):
    honest = {
        "quote": enrolled.quote,
        "certificate": enrolled.identity.certificate,
        "nonce": enrolled.nonce,
        "expected": enrolled.known_good,
    }
    return enrolled.verifier.check_quote(**honest | changes)


def check_key(enrolled, key, nonce=None):
    return enrolled.verifier.check_key(key, enrolled.identity.certificate, nonce or enrolled.nonce)


def never(_challenge):
    pytest.fail("the CA sent a challenge")


def reissued(der, folder, days_left=1, extensions=True):
    """Return a certificate like this one from another issuer of the same name, and that issuer."""
    model, key = x509.load_der_x509_certificate(der), ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)

    def sign(subject, public_key, days, uses):
        dates = (now - timedelta(days=9), now + timedelta(days=days))
        builder = x509.CertificateBuilder(model.issuer, subject, public_key, 1, *dates)
        for use in uses:
            builder = builder.add_extension(use, critical=False)
        return builder.sign(key, hashes.SHA256())

    issuer = sign(model.issuer, key.public_key(), 1, [x509.BasicConstraints(True, 0)])
    (folder / "issuer.pem").write_bytes(issuer.public_bytes(serialization.Encoding.PEM))
    use = model.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    copy = sign(model.subject, model.public_key(), days_left, [use] * extensions)
    return copy.public_bytes(serialization.Encoding.DER), folder / "issuer.pem"


def test_an_aik_certificate_names_the_holder_and_not_the_tpm(enrolled):
    certificate = x509.load_der_x509_certificate(enrolled.identity.certificate)
    assert certificate.subject.rfc4514_string() == "CN=alice"
    assert certificate.public_key().public_numbers().n.to_bytes(256) in enrolled.request.aik_public
    ek = x509.load_der_x509_certificate(enrolled.request.ek_certificate).public_key()
    assert ek.public_numbers().n.to_bytes(256) not in enrolled.identity.certificate


def test_an_unknown_tpm_is_refused(enrolled, tmp_path):
    forged, _ = reissued(enrolled.request.ek_certificate, tmp_path)
    with pytest.raises(Refused, match="from an unknown TPM"):
        enrolled.ca.certify(replace(enrolled.request, ek_certificate=forged), never)


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [({"days_left": -1}, "expired"), ({"extensions": False}, "not one for an EK")],
)
def test_a_known_issuer_is_not_enough(enrolled, tmp_path, flaw, reason):
    flawed, issuer = reissued(enrolled.request.ek_certificate, tmp_path, **flaw)
    with pytest.raises(Refused, match=reason):
        attestation.PrivacyCa([issuer]).certify(
            replace(enrolled.request, ek_certificate=flawed), never
        )


def test_the_tpm_activates_no_credential_for_a_key_that_it_lacks(enrolled, agent):
    outside = replace(enrolled.request, aik_public=damaged(enrolled.request.aik_public, (200, 1)))
    with pytest.raises(Refused, match=r"not in the EK's TPM.*Activate"):
        enrolled.ca.certify(outside, agent.activate)
    with pytest.raises(Refused, match=r"not in the EK's TPM.*answer"):
        enrolled.ca.certify(enrolled.request, lambda _challenge: bytes(32))
    assert enrolled.ca.certify(enrolled.request, agent.activate)


def test_a_decryption_key_is_no_aik(enrolled):
    with pytest.raises(Refused, match=r"not a restricted signing key|no RSA-2048 identity key"):
        enrolled.ca.certify(replace(enrolled.request, aik_public=enrolled.key.public), never)


def test_a_key_that_can_leave_its_tpm_is_refused(machine, enrolled):
    attested, public = enrolled.key.attested, enrolled.key.public
    if machine.version == "1.2":
        attested = damaged(attested, (9, 0x02))  # migratable
    else:
        public = damaged(public, (7, 0x02))  # fixedTPM
        loose = replace(enrolled.request, aik_public=damaged(enrolled.request.aik_public, (7, 2)))
        with pytest.raises(Refused, match="the AIK can leave its TPM"):
            enrolled.ca.certify(loose, never)
    with pytest.raises(Refused, match="the key can leave its TPM"):
        structures.of(machine.version).certified(attested, public)


def test_each_fault_of_a_quote_has_its_own_reason(enrolled, tmp_path):
    assert check_quote(enrolled) == enrolled.known_good
    quote, good = enrolled.quote, enrolled.known_good[23]
    other = bytes(len(good))
    foreign, _ = reissued(enrolled.identity.certificate, tmp_path)
    certification = replace(quote, attested=enrolled.key.attested, signature=enrolled.key.signature)
    for reason, changes in [
        ("not from the privacy CA", {"certificate": foreign}),
        ("AIK certificate is malformed", {"certificate": b""}),
        ("not signed by the certified AIK", {"quote": replace(quote, signature=bytes(256))}),
        ("quote is malformed", {"quote": certification}),
        ("not fresh", {"nonce": b"another"}),
        ("not those that were quoted", {"quote": replace(quote, pcrs={16: other, 23: other})}),
        ("not those that were quoted", {"quote": replace(quote, pcrs={15: other, 23: good})}),
        ("no PCR can hold", {"quote": replace(quote, pcrs={16: other + good, 23: b""})}),
        ("leaves out PCR 10", {"expected": {10: None}}),
        ("PCR 23 differs", {"expected": {16: other, 23: other}}),
    ]:
        with pytest.raises(Refused, match=reason):
            check_quote(enrolled, **changes)


def test_each_fault_of_a_key_has_its_own_reason(enrolled):
    key, quote = enrolled.key, enrolled.quote
    check_key(enrolled, key)
    with pytest.raises(Refused, match="not fresh"):
        check_key(enrolled, key, b"another")
    for reason, changes in [
        ("not signed by the certified AIK", {"signature": quote.signature}),
        ("is malformed", {"attested": quote.attested, "signature": quote.signature}),
        ("not the one that was certified", {"public": damaged(key.public, (200, 1))}),
    ]:
        with pytest.raises(Refused, match=reason):
            check_key(enrolled, replace(key, **changes))


@quick
@given(part=st.sampled_from(["public", "attested", "signature"]), damage=damages)
def test_no_damaged_key_is_accepted(enrolled, part, damage):
    key = replace(enrolled.key, **{part: damaged(getattr(enrolled.key, part), damage)})
    with pytest.raises(Refused):
        check_key(enrolled, key)


@quick
@given(part=st.integers(0, 4), damage=damages)
def test_no_damaged_quote_is_accepted(enrolled, part, damage):
    quote = enrolled.quote
    parts = [quote.attested, quote.signature, bytes(quote.pcrs), *quote.pcrs.values()]
    parts[part] = damaged(parts[part], damage)
    line = " ".join(["ok", *map(bytes.hex, parts)]).encode()
    with pytest.raises(Refused):
        check_quote(enrolled, quote=attestation.Quote.parse(line))


@quick
@given(part=st.sampled_from(["ek_certificate", "aik_public"]), damage=damages)
def test_a_damaged_request_is_refused_and_raises_nothing_else(enrolled, part, damage):
    request = replace(enrolled.request, **{part: damaged(getattr(enrolled.request, part), damage)})
    with pytest.raises(Refused):
        enrolled.ca.certify(request, lambda _challenge: b"")


def test_an_issuer_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(InputError, match=r"missing\.pem must hold"):
        attestation.PrivacyCa([tmp_path / "missing.pem"])

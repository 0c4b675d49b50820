"""A trace tells primary keys apart, and gives nothing to test a guess at their secrets against."""

import msgspec
import pytest

from swtpm_timing import profiles
from swtpm_timing.options import Options
from swtpm_timing.tpm import swtpm
from swtpm_timing.tpm.tpm2 import Tpm2, sized, storage

OF_THE_CLOCK = ("time", "idle_ms", "delivered_ms")


def with_unique(kind, secret):
    template = storage(kind)
    if kind.startswith("RSA"):
        return template[:-2] + sized(secret)
    return template[:-4] + sized(secret) + sized(b"")


def with_policy(kind, secret):
    template = storage(kind)
    return template[:8] + sized(secret.ljust(32)) + template[10:]


def lines(templates):
    with swtpm.started("2.0", profiles.find("infineon-slb9670"), Options(mode="account")) as tpm:
        client = Tpm2(tpm.connection)
        for template in templates:
            client.flush(client.create_primary(template))
        records = [one for one in tpm.records() if one.command == "TPM2_CreatePrimary"]
    fields = map(msgspec.structs.asdict, records)
    return [{key: one[key] for key in one if key not in OF_THE_CLOCK} for one in fields]


@pytest.mark.parametrize("hiding", [with_unique, with_policy])
@pytest.mark.parametrize("kind", ["RSA-2048", "ECC-NIST_P256"])
def test_nothing_depends_on_the_secret(kind, hiding):
    first, other, again = ours = lines(hiding(kind, pin) for pin in (b"1234", b"9999", b"1234"))
    assert ours == lines(hiding(kind, pin) for pin in (b"0000", b"4711", b"0000"))
    assert first["template"] == again["template"] != other["template"]
    assert first["charged_ms"] == again["charged_ms"]
    assert kind != "RSA-2048" or first["charged_ms"] != other["charged_ms"]

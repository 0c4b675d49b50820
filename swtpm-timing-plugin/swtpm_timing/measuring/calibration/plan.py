"""Which tests are run, and how often."""

from dataclasses import dataclass

from swtpm_timing.measuring import metered_work
from swtpm_timing.measuring.workloads import CATALOGUE, Test, metered
from swtpm_timing.measuring.workloads.tpm12_steps import CATALOGUE_12, OWNERS_TESTS
from swtpm_timing.pricing import Work

MAX_NV_SAMPLES = 10

_COMMON = {
    "key": ("RSA-1024", "RSA-2048", "ECC-NIST_P256", "ECC-NIST_P384", "AES-128", "HMAC-SHA256"),
    "scheme": ("RSASSA", "RSAPSS", "OAEP", "RSAES", "NULL", "ECDSA", "ECDH"),
    "mode": ("CFB",),
}
_RARE_COMMANDS = ("TPM2_EC_Ephemeral", "TPM2_ZGen_2Phase")


@dataclass(frozen=True)
class Effort:
    """A test ends at `most` samples or, once it has `least`, when the TPM has spent `seconds`."""

    least: int
    most: int
    seconds: float = 0.0

    def is_done(self, samples_ms: list[float]) -> bool:
        enough = len(samples_ms) >= self.least and sum(samples_ms) >= 1000 * self.seconds
        return enough or len(samples_ms) >= self.most


def makes_rsa_key(test: Test) -> bool:
    return "_Create" in test.command and test.get("key").startswith("RSA")


def uses_nv(test: Test) -> bool:
    return test.command.startswith("TPM2_NV_")


@dataclass(frozen=True)
class Plan:
    """Counts that are None follow the TPM's speed."""

    samples: int | None = None
    key_samples: int | None = None
    everything: bool = False
    nv: bool = False
    as_owner: bool = False

    def tests(self, tpm_version: str) -> list[Test]:
        """The searches for primes come last: they are the slow part, and run back to back."""
        catalogue = CATALOGUE if tpm_version == "2.0" else CATALOGUE_12
        return sorted(filter(self._includes, catalogue), key=makes_rsa_key)

    def works(self, tpm_version: str) -> dict[Test, Work]:
        """Return the tests that a guest's TPM can do, each with the work that it does."""
        tests = self.tests(tpm_version)
        known = metered_work.load() if tpm_version == "2.0" else metered(tests, tpm_version)
        return {test: known[test] for test in tests if test in known}

    def effort(self, test: Test) -> Effort:
        if makes_rsa_key(test):
            count = self.key_samples
            seconds = 15 if test.get("key") == "RSA-1024" else 60
            return Effort(count, count) if count else Effort(3, 100, seconds)
        if uses_nv(test):
            count = min(self.samples or MAX_NV_SAMPLES, MAX_NV_SAMPLES)
            return Effort(count, count)
        return Effort(self.samples, self.samples) if self.samples else Effort(8, 100, 1)

    def _includes(self, test: Test) -> bool:
        if uses_nv(test):
            return self.nv
        if test in OWNERS_TESTS:
            return self.as_owner
        if makes_rsa_key(test) and (self.key_samples == 0 or test.command == "TPM2_CreateLoaded"):
            return False  # CreateLoaded would repeat the search of Create
        common = all(test.get(name) in ("", *values) for name, values in _COMMON.items())
        return self.everything or (common and test.command not in _RARE_COMMANDS)

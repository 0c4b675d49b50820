"""Remote attestation on TPM 1.2 and 2.0: an agent in the guest, a privacy CA and a verifier.

See docs/scenarios.md#attestation.
"""

from swtpm_timing.attestation.agent import Agent, AgentFailed, start
from swtpm_timing.attestation.structures import CertifiedKey, Identity, IdentityRequest, Quote
from swtpm_timing.attestation.verifier import PrivacyCa, Recipient, Verifier, digest, pcr_value

__all__ = [
    "Agent",
    "AgentFailed",
    "CertifiedKey",
    "Identity",
    "IdentityRequest",
    "PrivacyCa",
    "Quote",
    "Recipient",
    "Verifier",
    "digest",
    "pcr_value",
    "start",
]

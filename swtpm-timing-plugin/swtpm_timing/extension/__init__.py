"""What-if TPMs: new commands, written in Python. docs/extensions.md has a tutorial."""

from swtpm_timing.extension.api import Extension, Request, Tpm
from swtpm_timing.extension.blocks import Reason, Refusal
from swtpm_timing.extension.keys import RsaKey, Scheme, SigningKey

__all__ = ["Extension", "Reason", "Refusal", "Request", "RsaKey", "Scheme", "SigningKey", "Tpm"]

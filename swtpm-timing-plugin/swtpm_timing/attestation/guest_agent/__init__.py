"""The program that uses the TPM inside a guest. `attestation.agent` copies it there and starts it.

It runs on the guest's Python, so it imports the standard library and its own modules only.
"""


class Failed(Exception):
    """A request could not be met. The agent says why, and goes on."""

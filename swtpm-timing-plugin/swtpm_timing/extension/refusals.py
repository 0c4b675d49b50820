"""The errors with which an extension's command can end."""

from enum import Enum


class Reason(Enum):
    """The usual reasons, each with its return code on TPM 1.2 and on TPM 2.0."""

    TAG = (0x1E, 0x01E)  # TPM_BADTAG, TPM_RC_BAD_TAG
    SIZE = (0x19, 0x095)  # TPM_BAD_PARAM_SIZE, TPM_RC_SIZE
    VALUE = (0x03, 0x084)  # TPM_BAD_PARAMETER, TPM_RC_VALUE
    HANDLE = (0x0C, 0x08B)  # TPM_INVALID_KEYHANDLE, TPM_RC_HANDLE
    DENIED = (0x01, 0x09D)  # TPM_AUTHFAIL, TPM_RC_POLICY_FAIL
    INTEGRITY = (0x21, 0x09F)  # TPM_DECRYPT_ERROR, TPM_RC_INTEGRITY
    SIGNATURE = (0x62, 0x09B)  # TPM_BAD_SIGNATURE, TPM_RC_SIGNATURE
    SPACE = (0x11, 0x14B)  # TPM_NOSPACE, TPM_RC_NV_SPACE


class Refusal(Exception):
    """Ends a command with an error. Its work so far is charged; its changes of state are undone."""

    def __init__(self, reason: Reason | int) -> None:
        super().__init__(reason)
        self.reason = reason

    def code(self, tpm_version: str) -> int:
        if isinstance(self.reason, Reason):
            return self.reason.value[tpm_version == "2.0"]
        return self.reason

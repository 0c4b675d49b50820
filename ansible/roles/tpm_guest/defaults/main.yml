---
# The versions of TPM to install software for: TrouSerS and tpm-tools for "1.2", tpm2-tss and
# tpm2-tools for "2.0". With both, one disk serves a VM of either kind.
tpm_guest_versions: ["1.2", "2.0"]

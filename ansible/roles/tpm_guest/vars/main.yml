---
__tpm_guest_packages:
  "1.2": [tpm-tools, trousers]
  "2.0": [libtss2-tcti-device0, tpm2-tools]

# An invented chip, in the form of tpm2-algtest's summary.
Manufacturer: "NTC"
Vendor string: "NPCT00x"
Firmware version: "7.20.1.300"

TPM2_Create:
- key parameters: RSA 2048
  operation stats (ms/op):
    avg op: 6000.00
    min op: 2000.00
    max op: 11000.00
  operation info:
    total iterations: 3
    successful: 3
    failed: 0
    error: None

TPM2_GetRandom:
- data length (bytes): 32
  operation stats (ms/op):
    avg op: 3.50
    min op: 3.00
    max op: 4.00
  operation info:
    total iterations: 3
    successful: 3
    failed: 0
    error: None

TPM2_Hash:
- hash algorithm: 0x000b
  data length (bytes): 256
  operation stats (ms/op):
    avg op: 6.00
    min op: 5.00
    max op: 7.00
  operation info:
    total iterations: 3
    successful: 3
    failed: 0
    error: None

TPM2_Sign:
- key parameters: RSA 2048
  scheme: 0x0014
  operation stats (ms/op):
    avg op: 203.92
    min op: 200.00
    max op: 212.25
  operation info:
    total iterations: 6
    successful: 6
    failed: 0
    error: None

<!-- The smallest VM with a TPM. It has no disk: only its firmware uses the TPM. -->
<domain type="qemu">
  <name>myvm</name>
  <memory unit="MiB">16</memory>
  <os><type>hvm</type></os>
  <features><acpi/></features>
  <devices>
    <tpm model="tpm-tis"><backend type="emulator" version="2.0"/></tpm>
  </devices>
</domain>

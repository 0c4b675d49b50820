"""Makes a VM's virtual TPM take as long as a named real chip."""

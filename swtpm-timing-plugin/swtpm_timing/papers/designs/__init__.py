"""The host's side of three published designs. Their TPM commands are in the `extensions` folder."""

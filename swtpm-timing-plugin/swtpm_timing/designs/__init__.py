"""The host's side of three published designs. Their TPM commands are in the `extensions` folder."""

from swtpm_timing.errors import Error


class Rejected(Error):
    """A party checked what another sent, and does not accept it."""

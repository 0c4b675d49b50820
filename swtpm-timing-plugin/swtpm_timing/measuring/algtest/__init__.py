"""Reads the results of tpm2-algtest (https://github.com/crocs-muni/tpm2-algtest)."""

from swtpm_timing.measuring.algtest.run import Result, Run
from swtpm_timing.measuring.algtest.sources import read

__all__ = ["Result", "Run", "read"]

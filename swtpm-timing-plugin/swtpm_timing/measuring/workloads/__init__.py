"""The tests that chips are timed by. One recipe serves a real TPM and the meter alike."""

from swtpm_timing.measuring.workloads.catalogue import ALGTEST, CATALOGUE, FURTHER
from swtpm_timing.measuring.workloads.metering import metered
from swtpm_timing.measuring.workloads.recipes import prepared
from swtpm_timing.measuring.workloads.workbench import Test, Workbench

__all__ = ["ALGTEST", "CATALOGUE", "FURTHER", "Test", "Workbench", "metered", "prepared"]

"""From a real chip to its profile: calibration, imported results, their workloads, and fitting."""

"""Measures a TPM and makes its profile. docs/calibration.md says how, and what is safe."""

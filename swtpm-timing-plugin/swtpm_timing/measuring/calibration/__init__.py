"""Measures a TPM and makes its profile. docs/profiles.md says how, and what is safe."""

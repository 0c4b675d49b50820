"""Helpers for all other packages: files, paths, messages, processes and system packages."""

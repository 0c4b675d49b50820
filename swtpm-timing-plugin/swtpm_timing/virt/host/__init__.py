"""Installs the hook and the wrapper on a libvirt host, and checks that they work."""

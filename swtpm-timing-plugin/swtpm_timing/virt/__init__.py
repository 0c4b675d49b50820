"""Timed TPMs under libvirt: the domain's metadata, the hook, its installation, and the lab."""

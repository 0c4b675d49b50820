"""Checks that need a clean Debian system, each in a chroot: `./run chroot`."""

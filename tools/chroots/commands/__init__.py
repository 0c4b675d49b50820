"""Each module is one command of `./run chroot`."""

"""One module for each command of `swtpm-timing`."""

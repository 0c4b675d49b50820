"""Compares what the same commands are charged on two stacks of swtpm and libtpms."""

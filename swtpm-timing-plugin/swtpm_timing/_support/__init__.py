"""What every part needs and none owns: files, paths, messages, processes and system packages."""

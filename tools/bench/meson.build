# c_client.py builds this as it needs it. Here it is only compiled, for the linter.
executable('client', 'client.c', include_directories: preload_headers, build_by_default: false)

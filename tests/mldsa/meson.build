# test_mldsa.py builds these as it needs them. Here they are only compiled, for the linter.
static_library(
  'mldsa-tests',
  files('fuzz.c', 'on-stack.c', 'secret-flow.c'),
  include_directories: mldsa_headers,
  build_by_default: false,
)

add_project_arguments(
  '-D_GNU_SOURCE',
  '-DOPENSSL_SUPPRESS_DEPRECATED', # libtpms calls them, so they must be intercepted
  '-DSWTPM_TIMING_VERSION="@0@"'.format(meson.project_version()),
  '-ffp-contract=off', # the same charges on every processor
  '-fstack-protector-strong',
  language: 'c',
)

# swtpm has loaded both already. libtpms is only looked up at run time, so that the plugin can
# tell when it has been preloaded into some other program.
libcrypto = dependency('libcrypto', version: '>=3.0')
libtpms = dependency('libtpms', version: '>=0.9').partial_dependency(compile_args: true)

preload_headers = include_directories('.')
pricing_sources = files(
  'meter/algorithms.c',
  'meter/commands.c',
  'meter/work.c',
  'persona/persona.c',
  'price/price.c',
  'price/settings.c',
)
meter_sources = files(
  'common/bytes.c',
  'meter/meter.c',
  'meter/primary.c',
  'meter/selftest.c',
  'meter/wire.c',
)
persona_sources = files(
  'persona/answers.c',
  'persona/needs.c',
  'persona/room.c',
  'record/subject.c',
  'swtpm/exchange.c',
)
extension_sources = files('extension/extension.c', 'extension/state.c', 'meter/guard.c')

preload = shared_module(
  'swtpm-timing',
  pricing_sources,
  meter_sources,
  persona_sources,
  extension_sources,
  files(
    'admit/fault.c',
    'admit/reload.c',
    'extension/runner.c',
    'meter/imports.c',
    'meter/openssl.c',
    'plugin.c',
    'record/output.c',
    'record/status.c',
    'record/trace.c',
    'setup/setup.c',
    'setup/steps.c',
    'swtpm/callbacks.c',
    'swtpm/intercept.c',
    'swtpm/log.c',
    'swtpm/refuse.c',
    'swtpm/saving.c',
    'swtpm/bus.c',
    'swtpm/wait.c',
  ),
  # A tail call into OpenSSL would make OpenSSL's own calls look like libtpms's. Fortified
  # headers define poll() inline, where it could not be intercepted. A command passes through
  # many small functions in many files, which link-time optimisation inlines.
  c_args: ['-fno-optimize-sibling-calls', '-U_FORTIFY_SOURCE', '-flto'],
  link_args: ['-Wl,-z,relro,-z,now', '-flto', '-fno-optimize-sibling-calls', '-O2'],
  dependencies: [libcrypto, libtpms],
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: package_dir / 'lib',
)

price = shared_module(
  'swtpm-timing-price',
  pricing_sources,
  ['common/bytes.c', 'persona/needs.c', 'price/api.c'],
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: package_dir / 'lib',
)

install_data('setup/ek-ca.pem', install_dir: data_dir)

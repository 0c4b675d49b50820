executable(
  'shim',
  'shim.c',
  link_args: ['-Wl,-z,relro,-z,now'],
  install: true,
  install_dir: package_dir / 'lib',
)

shared_module(
  'swtpm-timing-tcti',
  'tcti.c',
  link_args: ['-Wl,-z,relro,-z,now'],
  install: true,
  install_dir: package_dir / 'lib',
)

executable(
  'supervisor',
  ['calls.c', 'supervisor.c'],
  link_args: ['-Wl,-z,relro,-z,now'],
  install: true,
  install_dir: package_dir / 'lib',
)

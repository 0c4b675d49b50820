# What `meson install` adds to the package: a command, a man page and completion.
#
# The hook, the lab and extensions start Python again with an empty environment, so the package
# must be importable without PYTHONPATH, under any prefix. It gets a virtual environment of its
# own that also sees the system's modules.

facts = run_command(
  [python, '-I', '-B', files('build.py'), 'check', get_option('fetch').to_string()],
  check: false,
)
if facts.returncode() != 0
  error(facts.stderr().strip())
endif
interpreter = facts.stdout().split('\n')[0]
borrowed = facts.stdout().split('\n')[1]

values = {
  'BORROWED': borrowed,
  'ENVIRONMENT': environment_dir,
  'HOME': import('fs').parent(interpreter),
  'VERSION': meson.project_version(),
}
dist_info = site_dir / 'swtpm_timing-@0@.dist-info'.format(meson.project_version())
foreach file, destination : {
  'METADATA': dist_info,
  'modules.pth': site_dir,
  'pyvenv.cfg': environment_dir,
  'swtpm-timing': get_option('bindir'),
}
  configure_file(input: file + '.in', output: file, configuration: values, install_dir: destination)
endforeach
install_data('entry_points.txt', install_dir: dist_info)
install_symlink('python', pointing_to: interpreter, install_dir: environment_dir / 'bin')

fetched = []
if get_option('fetch')
  fetched = custom_target(
    input: 'fetched.txt',
    output: 'fetched',
    command: [
      [python, '-m', 'pip', 'install', '--no-cache-dir', '--no-compile', '--no-deps', '--upgrade'],
      ['--no-binary=msgspec', '--requirement', '@INPUT@', '--target', '@OUTPUT@'],
    ],
    console: true,
    install: true,
    install_dir: site_dir,
  )
endif

share = get_option('datadir')
foreach file : [
  ['swtpm-timing.1', get_option('mandir') / 'man1', ['man']],
  ['swtpm-timing.bash', share / 'bash-completion/completions', ['completion', 'bash']],
  ['swtpm-timing.fish', share / 'fish/vendor_completions.d', ['completion', 'fish']],
  ['_swtpm-timing', share / 'zsh/site-functions', ['completion', 'zsh']],
]
  custom_target(
    output: file[0],
    depfile: file[0] + '.d',
    command: [
      [python, '-I', '-B', files('build.py'), 'write', '@OUTPUT@', '@DEPFILE@', price],
      [meson.project_version(), file[2]],
    ],
    depends: fetched,
    install: true,
    install_dir: file[1],
  )
endforeach

project(
  'swtpm-timing',
  'c',
  version: '0.2.0',
  license: 'BSD-3-Clause',
  meson_version: '>=1.0',
  default_options: ['c_std=c11', 'warning_level=3', 'buildtype=debugoptimized'],
)

python = import('python').find_installation('python3', pure: false)
if python.language_version().version_compare('<3.11')
  error('swtpm-timing needs Python 3.11 or later')
endif

if get_option('wheel')
  site_dir = python.get_install_dir()
else
  # Not lib/swtpm-timing: under /usr/local, `swtpm-timing libvirt install` makes that folder.
  environment_dir = get_option('prefix') / 'lib/swtpm-timing-env'
  site_dir = environment_dir / 'lib/python@0@/site-packages'.format(python.language_version())
endif
package_dir = site_dir / 'swtpm_timing'
data_dir = package_dir / 'data'

maintainers_files = ['measurements/README.md', 'measurements/capabilities.jsonl', 'measurements/chip-facts.toml', 'measurements/variable-properties.csv']

# Whole folders are installed, so that a new module, chip or scenario edits no build file.
foreach folder, destination : {
  'ansible': data_dir,
  'profiles': data_dir,
  'scenarios': data_dir,
  'swtpm-timing-plugin/extensions': data_dir,
  'swtpm-timing-plugin/swtpm_timing': site_dir,
  'vm-images': data_dir,
}
  # Meson takes no patterns.
  caches = run_command(
    ['find', folder, '-mindepth', '1', '-type', 'd', '-printf', '%P/__pycache__ '],
    check: true,
  ).stdout().split()
  install_subdir(
    folder,
    install_dir: destination,
    exclude_directories: ['__pycache__'] + caches,
    exclude_files: folder == 'profiles' ? maintainers_files : [],
  )
endforeach
install_data('apt-packages.txt', install_dir: data_dir)

subdir('swtpm-timing-plugin/preload')
subdir('swtpm-timing-plugin/libvirt')
subdir('swtpm-timing-plugin/exec')
subdir('swtpm-timing-plugin/mldsa')
if not get_option('wheel')
  subdir('swtpm-timing-plugin/environment')
endif
if get_option('tests')
  subdir('tools/bench')
  subdir('tests/mldsa')
  subdir('tests/preload/unit')
endif

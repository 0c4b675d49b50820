project(
  'swtpm-timing',
  'c',
  version: '0.1.0',
  license: 'BSD-3-Clause',
  meson_version: '>=1.0',
  default_options: ['c_std=c11', 'warning_level=3', 'buildtype=debugoptimized'],
)

python = import('python').find_installation(pure: false)
package_dir = python.get_install_dir() / 'swtpm_timing'

# Whole folders are installed, so that a new module, chip or scenario edits no build file.
install_subdir('swtpm-timing-plugin/swtpm_timing', install_dir: python.get_install_dir())
foreach folder : [
  'ansible',
  'measurements',
  'profiles',
  'scenarios',
  'swtpm-timing-plugin/extensions',
  'swtpm-timing-plugin/libvirt',
  'vm-images',
]
  install_subdir(folder, install_dir: package_dir / 'data')
endforeach
install_data('apt-packages.txt', install_dir: package_dir / 'data')

subdir('swtpm-timing-plugin/preload')
if get_option('tests')
  subdir('tests/c')
endif

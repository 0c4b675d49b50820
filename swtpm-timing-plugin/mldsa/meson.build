mldsa_headers = include_directories('.')
mldsa_sources = files('generate.c', 'ring.c', 'sample.c', 'shake.c', 'sign.c', 'storage.c', 'verify.c')
mldsa_variants = {'plain': 'PLAIN', 'on-demand': 'ON_DEMAND', 'smallest': 'SMALLEST'}

# massif would not see what a function keeps below the stack pointer, and binding a symbol on its
# first use takes kilobytes of stack.
mldsa_flags = meson.get_compiler('c').get_supported_arguments('-mno-red-zone')
mldsa_exports = meson.current_source_dir() / 'exports.map'

foreach name, variant : mldsa_variants
  shared_module(
    'mldsa-' + name,
    mldsa_sources,
    c_args: ['-DVARIANT=' + variant, mldsa_flags],
    link_args: ['-Wl,-z,relro,-z,now', '-Wl,--version-script=' + mldsa_exports],
    install: true,
    install_dir: package_dir / 'lib',
  )
endforeach

executable(
  'measure-mldsa',
  'measure.c',
  dependencies: libcrypto,
  link_args: ['-Wl,-z,relro,-z,now'],
  install: true,
  install_dir: package_dir / 'lib',
)

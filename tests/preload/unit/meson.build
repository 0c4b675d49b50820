cmocka = dependency('cmocka')

foreach name, sources : {
  'meter': [pricing_sources, meter_sources, 'no-libtpms.c'],
  'price': pricing_sources,
}
  test(
    name,
    executable(
      'test-' + name,
      'test-@0@.c'.format(name),
      sources,
      include_directories: preload_headers,
      dependencies: [cmocka, libcrypto],
    ),
  )
endforeach

# Only clang has libFuzzer. With any other compiler the target is just compiled, for the linter.
fuzz_sources = files('fuzz-extension.c', 'fuzz-persona.c', 'fuzz.c', 'no-libtpms.c')
if meson.get_compiler('c').get_id() == 'clang'
  executable(
    'fuzz',
    fuzz_sources,
    pricing_sources,
    meter_sources,
    persona_sources,
    extension_sources,
    include_directories: preload_headers,
    dependencies: [libcrypto, libtpms],
    c_args: '-fsanitize=fuzzer',
    link_args: '-fsanitize=fuzzer',
  )
else
  static_library('fuzz', fuzz_sources, include_directories: preload_headers)
endif

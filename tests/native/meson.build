# The vector core alone, built by its own meson.build, which tools/cross-test copies beside this.
project('check_tables', 'c', default_options: ['buildtype=release', 'c_std=c11', 'warning_level=2'])

cc = meson.get_compiler('c')
subdir('simd')
executable('check_tables', 'check_tables.c', dependencies: simd)

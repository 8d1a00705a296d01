project(
  'rkhs_fast',
  'c',
  'cython',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=c11', 'warning_level=2'],
)

cc = meson.get_compiler('c')
py = import('python').find_installation(pure: false)

subdir('src/rkhs_fast')

subdir('_native')

py.extension_module(
  'cython_api',
  'cython_api.pyx',
  cython_args: cython_args,
  c_args: cc.get_supported_arguments('-Wno-unused-parameter'),
  # It calls the tables inside _native.tiles, so it needs only the headers.
  dependencies: simd.partial_dependency(includes: true),
  install: true,
  subdir: 'rkhs_fast',
)

# Exclusions cannot be patterns, and a checkout that has been run has a cache in every package.
list_caches = 'import glob, sys; print(*glob.glob("**/__pycache__", root_dir=sys.argv[1], recursive=True))'
caches = run_command(py, '-c', list_caches, meson.current_source_dir(), check: true).stdout().split()

install_subdir(
  meson.current_source_dir(),
  install_dir: py.get_install_dir(),
  exclude_directories: ['_native'] + caches,
  exclude_files: ['meson.build', 'cython_api.pyx'],
  install_tag: 'python-runtime',
)

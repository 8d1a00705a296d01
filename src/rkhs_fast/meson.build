subdir('_native')

install_subdir(
  meson.current_source_dir(),
  install_dir: py.get_install_dir(),
  exclude_directories: ['_native', '__pycache__'],
  exclude_files: ['meson.build'],
  install_tag: 'python-runtime',
)

project('kernel_descent', 'c', 'cython')

py = import('python').find_installation(pure: false)
find_pxd = 'from rkhs_fast.cython_api import get_include; print(get_include())'
cython_args = ['-I', run_command(py, '-c', find_pxd, check: true).stdout().strip()]

py.extension_module('kernel_descent', 'kernel_descent.pyx', cython_args: cython_args, install: true)

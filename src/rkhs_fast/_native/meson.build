subdir('simd')

directives = ['boundscheck=False', 'wraparound=False', 'cdivision=True', 'initializedcheck=False']
cython_args = ['-3']
foreach directive : directives
  cython_args += ['-X', directive]
endforeach

modules = [
  'bisection', 'blas', 'blocks', 'cells', 'jacobian', 'lbfgs', 'neighbours', 'pointwise', 'sparse',
  'tiles',
]
foreach module : modules
  py.extension_module(
    module,
    module + '.pyx',
    cython_args: cython_args,
    # Methods share one signature, whether or not they read every argument.
    c_args: cc.get_supported_arguments('-Wno-unused-parameter'),
    dependencies: simd,
    install: true,
    subdir: 'rkhs_fast/_native',
  )
  py.install_sources(module + '.pyi', subdir: 'rkhs_fast/_native')
endforeach
py.install_sources('__init__.py', 'types.py', subdir: 'rkhs_fast/_native')

# Contraction gives fused multiply-adds under -std=c11. Fast-math would break the vector exp.
simd_args = cc.get_supported_arguments('-ffp-contract=fast', '-fno-math-errno')

variants = {'portable': []}
dispatch_args = []
if cc.get_argument_syntax() == 'gcc'
  if host_machine.cpu_family() == 'x86_64'
    # On Windows, GCC spills vectors by aligned moves to a stack that it has not aligned (its bug
    # 54412). The assembler, from binutils 2.38 on, can make all such moves unaligned.
    is_mingw = host_machine.system() in ['windows', 'cygwin'] and cc.get_id() == 'gcc'
    moves = is_mingw ? ['-Wa,-muse-unaligned-vector-move'] : []
    variants += {
      'avx2': moves + ['-DRK_AVX2', '-mavx2', '-mfma'],
      'avx512': moves + ['-DRK_AVX512', '-mavx512f', '-mavx512dq', '-mfma'],
    }
    dispatch_args += '-DRK_HAVE_X86'
  elif host_machine.cpu_family() == 'aarch64'
    variants += {'neon': ['-DRK_NEON']}
    dispatch_args += '-DRK_HAVE_NEON'
  endif
endif

tables = []
foreach name, flags : variants
  foreach bits : ['32', '64']
    table = 'rk_@0@_f@1@'.format(name, bits)
    tables += static_library(
      table,
      'variant.c',
      c_args: simd_args + flags + ['-DRK_BITS=' + bits, '-DRK_TABLE=' + table],
      gnu_symbol_visibility: 'hidden',
    )
  endforeach
endforeach

simd = declare_dependency(
  link_with: static_library(
    'rk_simd',
    'dispatch.c',
    c_args: dispatch_args,
    link_with: tables,
    gnu_symbol_visibility: 'hidden',
  ),
  include_directories: '.',
  dependencies: cc.find_library('m', required: false),
)

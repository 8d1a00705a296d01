/* One table of the core. Compiled once for each instruction set and precision. */
#define _DEFAULT_SOURCE /* for madvise */

#include "forward.h"
#include "pairs.h"
#include "squares.h"
#if RK_BITS == 64
#include "cells.h"
#include "elimination.h"
#include "fused.h"
#include "stored.h"
#endif

const rk_table RK_TABLE = {
    pack_centers, prepare_centers, fill_centers, gram, product, BY_PRECISION(NULL, fused), apply,
    pair_steps, block_gram, block_product, BY_PRECISION(NULL, block_gradients),
    add_squares, BY_PRECISION(NULL, round_trip), BY_PRECISION(NULL, nearest_anchors),
    BY_PRECISION(NULL, solve_cell), BY_PRECISION(NULL, eliminate),
};

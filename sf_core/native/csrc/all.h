/* All of the C code, for one instruction set. plain.c, avx2.c and avx512.c each compile it, having defined:

   LANES           the floats in a vector
   BLOCK_VECTORS   the vectors across a block of a matrix product
   INTERLEAVED(i)  the indices that take lanes from two vectors in turn, from lane i on
   EXPORTED(name)  the name that Python calls
   TARGET          the instructions that it may use beyond the compiler's default, if any */

#include <math.h>
#include <stdint.h>
#include <string.h>

#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define USE(instructions) PRAGMA(clang attribute push(__attribute__((target(instructions))), apply_to = function))
#else
#define USE(instructions) PRAGMA(GCC target(instructions))
#endif
#ifdef TARGET
USE(TARGET)
#endif

#define PAIRS_2(i) i, i + LANES, i + 1, i + 1 + LANES
#define PAIRS_4(i) PAIRS_2(i), PAIRS_2(i + 2)
#define PAIRS_8(i) PAIRS_4(i), PAIRS_4(i + 4)

#include "functions.h"
#include "elementwise.h"
#include "structs.h"
#include "matrix.h"
#include "normalizers.h"
#include "network.h"
#include "distributions.h"
#include "act.h"
#include "targets.h"
#include "adam.h"
#include "ppo.h"
#include "sac.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

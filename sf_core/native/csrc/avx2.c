/* The version for x86-64 CPUs with AVX2. */

#ifdef __x86_64__
#define LANES 8
#define BLOCK_VECTORS 2
#define INTERLEAVED PAIRS_4
#define EXPORTED(name) name##_avx2
#define TARGET "avx2,fma"
#include "all.h"
#endif

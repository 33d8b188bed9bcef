/* The version for x86-64 CPUs with AVX-512. */

#ifdef __x86_64__
#define LANES 16
#define BLOCK_VECTORS 4
#define INTERLEAVED PAIRS_8
#define EXPORTED(name) name##_avx512
#define TARGET "avx512f,avx512vl,avx512dq,avx512bw,fma"
#include "all.h"
#endif

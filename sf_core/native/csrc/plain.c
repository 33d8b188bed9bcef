/* The version for any CPU, ARM's included, and the questions that Python asks before it calls any version. */

#define LANES 4
#define BLOCK_VECTORS 2
#define INTERLEAVED PAIRS_2
#define EXPORTED(name) name##_plain
#include "all.h"

/* How many of plain, avx2 and avx512, in that order, this CPU can run. */
int usable_versions(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return 2 + (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw"));
#endif
    return 1;
}

/* It differs from Python's if the library was built from other sources. */
int size_of_structs(void) {
    return sizeof(Learner) + sizeof(SoftLearner) + sizeof(Layer) + sizeof(Part) + sizeof(Parameter);
}

/* The one matrix product that both passes use, and transposition. */

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define BLOCK_ROWS 6 /* with BLOCK_VECTORS, as many sums as fit in the registers */

/* A matrix with any strides, so a transposed one costs nothing. */
typedef struct {
    const float *data;
    int64_t down, across;
} Strided;

static inline int64_t whole_vectors(int64_t count) { return (count + LANES - 1) / LANES * LANES; }

/* `rows` and `vectors` are constants wherever this is inlined. */
INLINE void multiply_block(float *c, int64_t c_stride, Strided a, const float *b, int64_t b_stride, int64_t depth,
                           int rows, int vectors) {
    Vector sums[BLOCK_ROWS][BLOCK_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (Vector){0};
    for (int64_t k = 0; k < depth; k++, a.data += a.across, b += b_stride)
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += a.data[i * a.down] * ((const Vector *)b)[j];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) ((Vector *)(c + i * c_stride))[j] += sums[i][j];
}

INLINE void multiply_columns(float *c, int64_t c_stride, Strided a, const float *b, int64_t b_stride, int64_t height,
                             int64_t depth, int vectors) {
    for (int64_t rows; height; height -= rows, c += rows * c_stride, a.data += rows * a.down) {
        rows = height >= BLOCK_ROWS ? BLOCK_ROWS : height >= 2 ? 2 : 1;
        if (rows == BLOCK_ROWS) multiply_block(c, c_stride, a, b, b_stride, depth, BLOCK_ROWS, vectors);
        else if (rows == 2) multiply_block(c, c_stride, a, b, b_stride, depth, 2, vectors);
        else multiply_block(c, c_stride, a, b, b_stride, depth, 1, vectors);
    }
}

/* C += A B, for A of [height, depth] and B of [depth, width]. `width` is a multiple of LANES. */
static void multiply(float *c, int64_t c_stride, Strided a, const float *b, int64_t b_stride, int64_t height,
                     int64_t depth, int64_t width) {
    int64_t x = 0;
    for (; x + BLOCK_VECTORS * LANES <= width; x += BLOCK_VECTORS * LANES)
        multiply_columns(c + x, c_stride, a, b + x, b_stride, height, depth, BLOCK_VECTORS);
    for (; x < width; x += LANES) multiply_columns(c + x, c_stride, a, b + x, b_stride, height, depth, 1);
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(4 * LANES)))){__VA_ARGS__})
#endif

/* Write `count` features as [width][whole_vectors(count)], padded with zeros. */
static void transpose(float *out, const Feature *in, int64_t count, int64_t width) {
    for (int64_t first = 0, stride = whole_vectors(count); first < count; first += LANES)
        for (int64_t s = 0; s < width; s += LANES) {
            Vector square[LANES], mixed[LANES];
            UNROLLED for (int i = 0; i < LANES; i++)
                square[i] = first + i < count ? *(const Vector *)&in[first + i][s] : (Vector){0};
            /* Interleaving the top half with the bottom half log2(LANES) times transposes a square. */
            UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
                UNROLLED for (int i = 0; i < LANES / 2; i++) {
                    mixed[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], INTERLEAVED(0));
                    mixed[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], INTERLEAVED(LANES / 2));
                }
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = mixed[i];
            }
            UNROLLED for (int i = 0; i < LANES; i++) *(Vector *)&out[(s + i) * stride + first] = square[i];
        }
}

static inline float sum_of(const float *values, int64_t width) {
    Vector sums = {0};
    for (int64_t s = 0; s < width; s += LANES) sums += *(const Vector *)&values[s];
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++)
        sums = SHUFFLE(sums, sums, INTERLEAVED(0)) + SHUFFLE(sums, sums, INTERLEAVED(LANES / 2));
    return sums[0];
}

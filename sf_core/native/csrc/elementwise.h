/* Loops that PyTorch or NumPy runs in several passes, or through a slow exponential. models/kernels.py calls them. */

typedef uint16_t bfloat16;

static inline float load_float(float x) { return x; }
static inline float store_float(float x) { return x; }
static inline float load_bfloat16(bfloat16 x) { return from_bits((uint32_t)x << 16); }
static inline bfloat16 store_bfloat16(float x) { return (to_bits(x) + 0x7fff + (to_bits(x) >> 16 & 1)) >> 16; }

#define KERNELS_FOR(type)                                                                                           \
    void EXPORTED(elu_##type)(const type *restrict in, type *restrict out, int64_t size) {                          \
        for (int64_t i = 0; i < size; i++) out[i] = store_##type(elu(load_##type(in[i])));                          \
    }                                                                                                               \
    void EXPORTED(tanh_##type)(const type *restrict in, type *restrict out, int64_t size) {                         \
        for (int64_t i = 0; i < size; i++) out[i] = store_##type(hyperbolic_tangent(load_##type(in[i])));           \
    }                                                                                                               \
    void EXPORTED(normalize_##type)(const uint8_t *restrict in, type *restrict out, const float *shift,             \
                                    const float *scale, int64_t rows, int64_t size, float limit) {                  \
        for (int64_t row = 0; row < rows; row++, in += size, out += size)                                           \
            for (int64_t i = 0; i < size; i++) {                                                                    \
                float x = (in[i] - shift[i]) * scale[i];                                                            \
                x = x < -limit ? -limit : x;                                                                        \
                out[i] = store_##type(x > limit ? limit : x);                                                       \
            }                                                                                                       \
    }

KERNELS_FOR(float)
KERNELS_FOR(bfloat16)

/* Exact for up to 32,768 rows. */
void EXPORTED(add_deviations)(const uint8_t *restrict in, const uint8_t *centre, int32_t *restrict total,
                              int32_t *restrict squares, int64_t rows, int64_t size) {
    for (int64_t row = 0; row < rows; row++, in += size)
        for (int64_t i = 0; i < size; i++) {
            int32_t deviation = in[i] - centre[i];
            total[i] += deviation;
            squares[i] += deviation * deviation;
        }
}

/* Bilinear resizing of RGB bytes, in OpenCV's fixed point. `rows` and `columns` are each four lists: the pixel before
   each new one, the pixel after it, and the weights of those two. */
void EXPORTED(resize_rgb)(const uint8_t *restrict in, uint8_t *restrict out, const int32_t *rows,
                          const int32_t *columns, int64_t old_width, int64_t height, int64_t width) {
    int32_t lines[2][3 * width]; /* the old rows above and below, at the new width */
    for (int64_t y = 0; y < height; y++, out += 3 * width) {
        for (int side = 0; side < 2; side++) {
            const uint8_t *row = in + rows[side * height + y] * old_width * 3;
            for (int64_t x = 0; x < width; x++) {
                const uint8_t *left = row + columns[x] * 3, *right = row + columns[width + x] * 3;
                int32_t of_left = columns[2 * width + x], of_right = columns[3 * width + x];
                for (int c = 0; c < 3; c++) lines[side][3 * x + c] = left[c] * of_left + right[c] * of_right;
            }
        }
        int32_t of_above = rows[2 * height + y], of_below = rows[3 * height + y];
        for (int64_t i = 0; i < 3 * width; i++)
            out[i] = (((lines[0][i] >> 4) * of_above >> 16) + ((lines[1][i] >> 4) * of_below >> 16) + 2) >> 2;
    }
}

/* Running normalisation, as in models/normalizers.py. */

#define NORMALIZER_CLIP 5.0f
#define NORMALIZER_EPSILON 1e-5

static inline float limit_of(const Normalizer *normalizer) { return normalizer->running ? NORMALIZER_CLIP : INFINITY; }

static inline float element(Rows rows, int64_t sample, int64_t column) {
    const char *row = rows.data + sample * rows.stride;
    return rows.is_bytes ? ((const uint8_t *)row)[column] : ((const float *)row)[column];
}

static void normalize(const Normalizer *normalizer, int64_t column, float *values, int64_t count) {
    float shift = normalizer->shift[column], scale = normalizer->scale[column], limit = limit_of(normalizer);
    for (int64_t s = 0; s < count; s++) values[s] = clamp((values[s] - shift) * scale, -limit, limit);
}

static inline float denormalized(const Normalizer *normalizer, float value) {
    return clamp(value, -limit_of(normalizer), limit_of(normalizer)) / normalizer->scale[0] + normalizer->shift[0];
}

/* Merge the first `samples` rows, or those of them that are `valid`, into the running statistics. `sums` is working
   memory for two rows. */
static void update_normalizer(const Normalizer *normalizer, Rows rows, const uint8_t *valid, int64_t samples,
                              double *sums) {
    if (!normalizer->running) return;
    double *totals = sums, *squares = sums + rows.width, size = 0, before = *normalizer->count;
    memset(sums, 0, 2 * rows.width * sizeof *sums);
    for (int64_t sample = 0; sample < samples; sample++) {
        if (valid && !valid[sample]) continue;
        size++;
        for (int64_t i = 0; i < rows.width; i++) {
            double deviation = (double)element(rows, sample, i) - element(rows, 0, i);
            totals[i] += deviation;
            squares[i] += deviation * deviation;
        }
    }
    for (int64_t i = 0; i < rows.width; i++)
        if (size < 2 || !isfinite((float)squares[i])) return; /* a batch that overflows is left out */

    double count = *normalizer->count = before + size, offset = normalizer->offset, divisor = normalizer->divisor;
    for (int64_t i = 0; i < rows.width; i++) {
        double *mean = &normalizer->running_mean[i], *variance = &normalizer->running_var[i];
        double delta = (element(rows, 0, i) + totals[i] / size - offset) / divisor - *mean;
        double own = fmax(squares[i] - totals[i] * totals[i] / size, 0) / ((size - 1) * divisor * divisor);
        *variance = (*variance * before + own * size + delta * delta * before * size / count) / count;
        *mean += delta * size / count;
        normalizer->scale[i] = 1 / (divisor * sqrt(*variance + NORMALIZER_EPSILON));
        normalizer->shift[i] = offset + divisor * *mean;
    }
}

/* The action distributions of models/distributions.py, over one tile. */

#define MASKED_LOGIT -1e9f
#define LOG_STDDEV_LIMIT 9.21034037f
#define HALF_LOG_TWO_PI 0.918938533f

/* Turn logits into log-probabilities. `allowed` may be null. */
static void log_softmax(Feature *logits, const Feature *allowed, int64_t options, int64_t count) {
    Feature largest, total;
    for (int64_t k = 0; allowed && k < options; k++)
        EACH_SAMPLE logits[k][s] = allowed[k][s] ? logits[k][s] : MASKED_LOGIT;
    EACH_SAMPLE largest[s] = logits[0][s], total[s] = 0;
    for (int64_t k = 1; k < options; k++)
        EACH_SAMPLE largest[s] = logits[k][s] > largest[s] ? logits[k][s] : largest[s];
    for (int64_t k = 0; k < options; k++) EACH_SAMPLE total[s] += exponential(logits[k][s] -= largest[s]);
    EACH_SAMPLE total[s] = logf(total[s]);
    for (int64_t k = 0; k < options; k++) EACH_SAMPLE logits[k][s] -= total[s];
}

static inline float limited(float log_stddev) { return clamp(log_stddev, -LOG_STDDEV_LIMIT, LOG_STDDEV_LIMIT); }

/* A number in [0, 1), from the generator SplitMix64 (Steele et al. 2014). */
static inline float uniform(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (int32_t)((z ^ z >> 31) >> 40) * 0x1p-24f;
}

static void sample_choice(float *action, const Feature *log_probs, int64_t options, int64_t count, uint64_t *random) {
    Feature left;
    EACH_SAMPLE left[s] = uniform(random), action[s] = 0;
    for (int64_t k = 0; k < options; k++) EACH_SAMPLE {
        float probability = exponential(log_probs[k][s]);
        action[s] = left[s] >= 0 && probability > 0 ? (float)k : action[s]; /* rounding never picks a masked option */
        left[s] -= probability;
    }
}

/* The Box-Muller transform, which gives two samples at a time. */
static void sample_gaussian(float *action, const float *mean, const float *log_stddev, int64_t count,
                            uint64_t *random) {
    for (int64_t s = 0; s < whole_vectors(count); s += 2) {
        float radius = sqrtf(-2 * logf(1 - uniform(random))), angle = 6.28318531f * uniform(random);
        action[s] = radius * cosf(angle), action[s + 1] = radius * sinf(angle);
    }
    EACH_SAMPLE action[s] = mean[s] + exponential(limited(log_stddev[s])) * action[s];
}

/* What the loss needs of the policy, summed over the parts of the action. The old policy is the one that acted. */
typedef struct {
    Feature log_ratio, entropy, divergence; /* the divergence is KL(new || old) */
    float entropy_weight, divergence_weight; /* in the loss */
} Comparison;

/* The two functions below add one part to a comparison. They write the gradient of the weighted entropy and divergence,
   and replace each old parameter with the gradient of the action's log-probability. */

static void compare_choices(Comparison *restrict sums, const Feature *log_probs, Feature *restrict old,
                            Feature *restrict gradient, const float *action, int64_t options, int64_t count) {
    Feature expected = {0};
    for (int64_t k = 0; k < options; k++) EACH_SAMPLE {
        float probability = exponential(log_probs[k][s]), change = log_probs[k][s] - old[k][s];
        float chosen = action[s] == (float)k;
        sums->log_ratio[s] += chosen * change;
        sums->entropy[s] -= probability * log_probs[k][s];
        sums->divergence[s] += probability * change;
        gradient[k][s] = sums->divergence_weight * change - sums->entropy_weight * log_probs[k][s];
        expected[s] += probability * gradient[k][s];
        old[k][s] = chosen - probability;
    }
    for (int64_t k = 0; k < options; k++) EACH_SAMPLE
        gradient[k][s] = exponential(log_probs[k][s]) * (gradient[k][s] - expected[s]);
}

static void compare_gaussians(Comparison *restrict sums, const float *mean, const float *log_stddev,
                              float *restrict old_mean, float *restrict old_log_stddev, float *restrict of_mean,
                              float *restrict of_log_stddev, const float *action, int64_t count) {
    EACH_SAMPLE {
        float own = limited(log_stddev[s]), old = limited(old_log_stddev[s]), is_free = own == log_stddev[s];
        float inverse = exponential(-own), old_inverse = exponential(-old), variances = exponential(2 * (own - old));
        float score = (action[s] - mean[s]) * inverse, old_score = (action[s] - old_mean[s]) * old_inverse;
        float moved = (mean[s] - old_mean[s]) * old_inverse;
        sums->log_ratio[s] += old - own + (old_score * old_score - score * score) / 2;
        sums->entropy[s] += own + HALF_LOG_TWO_PI + 0.5f;
        sums->divergence[s] += old - own + (variances + moved * moved - 1) / 2;
        of_mean[s] = sums->divergence_weight * moved * old_inverse;
        of_log_stddev[s] = is_free * (sums->entropy_weight + sums->divergence_weight * (variances - 1));
        old_mean[s] = score * inverse;
        old_log_stddev[s] = is_free * (score * score - 1);
    }
}

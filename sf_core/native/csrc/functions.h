/* The exponential and the activations, without branches or calls, so that compilers vectorise loops over them. */

#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float from_bits(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static inline uint32_t to_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }

/* A NaN stays one, here and in the functions below. */
static inline float clamp(float x, float lowest, float highest) {
    x = x < lowest ? lowest : x;
    return x > highest ? highest : x;
}

/* e^x - subtracted for |x| < 87, as 2^k e^r with a small r. */
static inline float exp_minus(float x, float subtracted) {
    const float rounder = 12582912.0f; /* adding 1.5 * 2^23 leaves a whole number in the lowest bits */
    float shifted = x * 1.44269504f + rounder, k = shifted - rounder;
    float r = x - k * 0.693359375f + k * 2.12194440e-4f; /* ln 2 in two parts, so that nothing cancels */
    float series =
        1 / 2.0f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)))));
    float power = from_bits((to_bits(shifted) + 127) << 23);
    return power * (r + r * r * series) + (power - subtracted);
}

/* e^x for x < 87. */
static inline float exponential(float x) { return x < -80.0f ? 0 : exp_minus(x, 0); }

static inline float elu(float x) { return x > 0 ? x : exp_minus(x < -30.0f ? -30.0f : x, 1); }

/* A rational function, fitted for the least relative error. With rounding, that is under 4e-7. */
static inline float hyperbolic_tangent(float x) {
    x = clamp(x, -8, 8);
    float s = x * x;
    return x * (1 + s * (0.134158596f + s * (0.00353707909f + s * (2.12993928e-5f + s * 1.43330343e-8f)))) /
           (1 + s * (0.467491865f + s * (0.026034493f + s * (3.35377321e-4f + s * 8.17189232e-7f))));
}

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
    float series = 1 / 2.0f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)))));
    float power = from_bits((to_bits(shifted) + 127) << 23);
    return power * (r + r * r * series) + (power - subtracted);
}

/* e^x for x < 87. */
static inline float exponential(float x) { return x < -80.0f ? 0 : exp_minus(x, 0); }

static inline float expm1_of_negative(float x) { return exp_minus(x < -30.0f ? -30.0f : x, 1); }

static inline float elu(float x) { return x > 0 ? x : expm1_of_negative(x); }

static inline float hyperbolic_tangent(float x) {
    float e = expm1_of_negative(-2 * fabsf(x));
    return copysignf(e / (e + 2), x);
}

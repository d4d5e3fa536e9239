/* The work on a row of logits that every token needs. ../../generate/_logits.py has NumPy's twins.
 *
 * The loops are written for compilers to vectorise: each block has a fixed length. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "convert.h"

enum { BLOCK = 64 };

#define FOR_EACH(step)                                                                             \
    size_t at = 0;                                                                                 \
    for (; at + BLOCK <= count; at += BLOCK)                                                       \
        for (size_t i = 0; i < BLOCK; i++) step;                                                   \
    for (size_t i = 0; at + i < count; i++) step

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Moves the sign, the exponent and the fraction to their places, and corrects the exponent's bias.
 * `*seen` gets its top bit from an infinity or a NaN, whose exponent carries when one is added. */
static inline float widen_one(int16_t half, uint16_t *seen) {
    *seen |= (uint16_t)((half & 0x7C00) + 0x0400);
    return from_bits((uint32_t)half << 13 & 0x8FFFE000u) * 0x1p112f;
}

/* e to the power of x, for x up to 0, within 4 parts in a million. Under -87 it gives 1e-38. */
static inline float exponential(float x) {
    const float whole = 12582912.0f; /* floats of this size have no fraction, so adding rounds */
    uint32_t bits = to_bits(x * 1.44269504f), lowest = to_bits(-125.0f);
    float power = from_bits(bits < lowest ? bits : lowest), rounded = power + whole;
    float f = power - (rounded - whole), square = f * f;
    float low = 0.99999926f + 0.69312181f * f, high = 0.24024745f + 0.05591786f * f;
    float two_to_f = low + square * (high + 0.00957010f * square);
    return from_bits(to_bits(two_to_f) + (to_bits(rounded) << 23));
}

#define FUNCTIONS(attribute, widen, sum_exp)                                                       \
    attribute static int widen(const int16_t *halves, float *values, size_t count) {               \
        uint16_t seen = 0;                                                                         \
        FOR_EACH(values[at + i] = widen_one(halves[at + i], &seen));                               \
        return !(seen >> 15);                                                                      \
    }                                                                                              \
    attribute static double sum_exp(const float *values, size_t count, float peak) {               \
        float sums[BLOCK] = {0};                                                                   \
        double total = 0;                                                                          \
        FOR_EACH(sums[i] += exponential(values[at + i] - peak));                                   \
        for (size_t i = 0; i < BLOCK; i++) total += sums[i];                                       \
        return total;                                                                              \
    }

FUNCTIONS(, plain_widen, plain_sum_exp)

/* Every ARM64 has NEON, but on x86-64 a compiler uses AVX2 only where it is told to. */
#if defined(__x86_64__) && (defined(__GNUC__) || defined(__clang__)) && !defined(_M_ARM64EC)
FUNCTIONS(__attribute__((target("avx2"))), vector_widen, vector_sum_exp)
#else
#define vector_widen plain_widen
#define vector_sum_exp plain_sum_exp
#endif

int aq_widen(const void *halves, void *values, size_t count, int vectors) {
    return (vectors ? vector_widen : plain_widen)(halves, values, count);
}

double aq_sum_exp(const void *values, size_t count, float peak, int vectors) {
    return (vectors ? vector_sum_exp : plain_sum_exp)(values, count, peak);
}

/* The work on a row of logits that every token needs. ../../generate/_logits.py has NumPy's twins.
 *
 * The loops are written for compilers to vectorise: each block has a fixed length, without which
 * GCC does not do so at -O2. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "convert.h"
#include "vectorising.h"

enum { BLOCK = 64, RUN = 512 };

#define FOR_EACH(step)                                                                             \
    size_t at = 0;                                                                                 \
    for (; at + BLOCK <= count; at += BLOCK)                                                       \
        for (size_t i = 0; i < BLOCK; i++) step;                                                   \
    for (size_t i = 0; at + i < count; i++) step

AQ_INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

AQ_INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Moves the sign, the exponent and the fraction to their places, and corrects the exponent's bias.
 * An infinity or a NaN becomes a number of 65536 or more, with its sign. */
AQ_INLINE float from_half(int16_t half) {
    return from_bits((uint32_t)half << 13 & 0x8FFFE000u) * 0x1p112f;
}

/* The exponent of an infinity or a NaN carries into the top bit when one is added to it. */
AQ_INLINE int widen(const int16_t *halves, float *values, size_t count) {
    uint16_t seen = 0;
    FOR_EACH((seen |= (uint16_t)((halves[at + i] & 0x7C00) + 0x0400),
              values[at + i] = from_half(halves[at + i])));
    return !(seen >> 15);
}

/* e to the power of x, for x up to 0, within 4 parts in a million. Under -87 it gives 2e-38. */
AQ_INLINE float exponential(float x) {
    /* Floats of this size have no fraction, so adding rounds. The 127 is an exponent's bias. */
    const float whole = 12582912.0f + 127, log2_e = 1.44269504f;
    x = from_bits(to_bits(x) < to_bits(-87.0f) ? to_bits(x) : to_bits(-87.0f));
    float rounded = x * log2_e + whole, f = x * log2_e - (rounded - whole);
    float two_to_f =
        0.99999926f + f * (0.69312181f + f * (0.24024745f + f * (0.05591786f + f * 0.00957010f)));
    return two_to_f * from_bits(to_bits(rounded) << 23);
}

/* Turns a float's bits into an integer that sorts as the float does, and that integer back. */
#define FLIPPED(bits, no_sign) ((bits) < 0 ? (bits) ^ (no_sign) : (bits))

/* The peak is found among such integers, each lowered until minus infinity is the least of all. The
 * NaNs that were below it wrap round to the top. Only the RUN that holds the peak is searched. */
#define SUMMARISE(name, type, no_sign, infinity, value_of)                                         \
    AQ_INLINE type name##_most(const type *logits, size_t count, type most) {                      \
        for (size_t i = 0; i < count; i++) {                                                       \
            type rank = (type)((uint32_t)FLIPPED(logits[i], no_sign) - ((no_sign) - (infinity)));  \
            most = rank > most ? rank : most;                                                      \
        }                                                                                          \
        return most;                                                                               \
    }                                                                                              \
    AQ_INLINE aq_summary name(const type *logits, size_t count) {                                  \
        const type nans = (no_sign) - (infinity), lowest = ~(no_sign);                             \
        type most = lowest;                                                                        \
        size_t index = 0;                                                                          \
        for (size_t start = 0; start < count; start += RUN) {                                      \
            type before = most;                                                                    \
            if (count - start >= RUN) most = name##_most(logits + start, RUN, most);               \
            else most = name##_most(logits + start, count - start, most);                          \
            if (most > before) index = start;                                                      \
        }                                                                                          \
        if (most == lowest) return (aq_summary){0, -INFINITY, 1};                                  \
        if (most >= (infinity) - nans) return (aq_summary){0, NAN, 1};                             \
        while (index < count - 1 && logits[index] != FLIPPED(most + nans, no_sign)) index++;       \
        float peak = value_of(logits[index]), sums[BLOCK] = {0};                                   \
        FOR_EACH(sums[i] += exponential(value_of(logits[at + i]) - peak));                         \
        double sum = 0;                                                                            \
        for (size_t i = 0; i < BLOCK; i++) sum += sums[i];                                         \
        return (aq_summary){index, peak, sum};                                                     \
    }

SUMMARISE(summarise_halves, int16_t, INT16_MAX, 0x7C00, from_half)
SUMMARISE(summarise_floats, int32_t, INT32_MAX, 0x7F800000, from_bits)

AQ_VECTORS static int vector_widen(const void *halves, void *values, size_t count) {
    return widen(halves, values, count);
}

int aq_widen(const void *halves, void *values, size_t count, int vectors) {
    return vectors ? vector_widen(halves, values, count) : widen(halves, values, count);
}

AQ_INLINE aq_summary summarise(const void *logits, size_t count, int type) {
    return type == AQ_FLOAT16 ? summarise_halves(logits, count) : summarise_floats(logits, count);
}

AQ_VECTORS static aq_summary vector_summarise(const void *logits, size_t count, int type) {
    return summarise(logits, count, type);
}

aq_summary aq_summarise(const void *logits, size_t count, int type, int vectors) {
    return vectors ? vector_summarise(logits, count, type) : summarise(logits, count, type);
}

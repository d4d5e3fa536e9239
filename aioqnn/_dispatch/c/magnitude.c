/* An array's largest magnitude, in one pass. ../../_execute/kernels.py says what it must equal.
 *
 * The loops are written for compilers to vectorise: a block has a fixed length, and floats are
 * compared by their bits, which rise with the magnitude from zero through infinity to NaN. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "convert.h"
#include "vectorising.h"

enum { BLOCK = 256 };

#define FOR_EACH(step)                                                                             \
    size_t at = 0;                                                                                 \
    for (; at + BLOCK <= count; at += BLOCK)                                                       \
        for (size_t i = 0; i < BLOCK; i++) step(values[at + i]);                                   \
    for (; at < count; at++) step(values[at])

/* As signed integers, the bits of a mask's values run from `mask` (-1e9) up to `minus_infinity`. */
#define FLOAT_STEP(bits)                                                                           \
    do {                                                                                           \
        kept = -(((bits) < mask) | ((bits) > minus_infinity));                                     \
        all_kept &= kept;                                                                          \
        size = (bits) & no_sign & kept;                                                            \
        most = size > most ? size : most;                                                          \
        size = (size - 1) & no_sign; /* so that zero is never the least */                         \
        least = size < least ? size : least;                                                       \
    } while (0)

#define INTEGER_STEP(value)                                                                        \
    do {                                                                                           \
        least = (value) < least ? (value) : least;                                                 \
        most = (value) > most ? (value) : most;                                                    \
    } while (0)

#define FLOATS(type, largest, first_mask, last_mask, value_of)                                     \
    do {                                                                                           \
        const type *values = array, no_sign = largest;                                             \
        const type mask = (type)first_mask, minus_infinity = (type)last_mask;                      \
        type least = largest, most = 0, all_kept = -1, kept, size;                                 \
        FOR_EACH(FLOAT_STEP);                                                                      \
        if (!all_kept && mask_peak > value_of(most)) return mask_peak;                             \
        if (least < most - 1 && value_of(least + 1) > narrow * value_of(most))                     \
            return -value_of(most);                                                                \
        return value_of(most);                                                                     \
    } while (0)

#define INTEGERS(type)                                                                             \
    do {                                                                                           \
        const type *values = array;                                                                \
        type least = 0, most = 0;                                                                  \
        FOR_EACH(INTEGER_STEP);                                                                    \
        return -(double)least > (double)most ? -(double)least : (double)most;                      \
    } while (0)

static double from_16_bits(int16_t bits) {
    int exponent = bits >> 10, fraction = bits & 0x3FF;
    if (exponent == 31) return fraction ? NAN : INFINITY;
    return (exponent ? (double)(fraction + 0x400) * (1 << (exponent - 1)) : fraction) / (1 << 24);
}

static double from_32_bits(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static double from_64_bits(int64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#define MAGNITUDE(name)                                                                            \
    static double name(const void *array, size_t count, int type, double narrow,                   \
                       double mask_peak) {                                                         \
        switch (type) {                                                                            \
        case AQ_FLOAT16: FLOATS(int16_t, INT16_MAX, 0xFC00, 0xFC00, from_16_bits);                 \
        case AQ_FLOAT32: FLOATS(int32_t, INT32_MAX, 0xCE6E6B28, 0xFF800000, from_32_bits);         \
        case AQ_FLOAT64:                                                                           \
            FLOATS(int64_t, INT64_MAX, 0xC1CDCD6500000000, 0xFFF0000000000000, from_64_bits);      \
        case AQ_INT8: INTEGERS(int8_t);                                                            \
        case AQ_INT16: INTEGERS(int16_t);                                                          \
        case AQ_INT32: INTEGERS(int32_t);                                                          \
        case AQ_INT64: INTEGERS(int64_t);                                                          \
        case AQ_UINT8: INTEGERS(uint8_t);                                                          \
        case AQ_UINT16: INTEGERS(uint16_t);                                                        \
        case AQ_UINT32: INTEGERS(uint32_t);                                                        \
        default: INTEGERS(uint64_t);                                                               \
        }                                                                                          \
    }

MAGNITUDE(plain_magnitude)
AQ_VECTORS MAGNITUDE(vector_magnitude)

double aq_magnitude(const void *values, size_t count, int type, double narrow, double mask_peak,
                    int vectors) {
    return (vectors ? vector_magnitude : plain_magnitude)(values, count, type, narrow, mask_peak);
}

/* Each conversion has a plain loop, which also takes what the vector loop leaves at the end.
 *
 * They divide wherever multiplying by the reciprocal could move a tie. They clamp before they round,
 * which gives the same since the bounds are whole. A signed code is handled as an unsigned one with
 * its top bit flipped. */
#include <stddef.h>
#include <stdint.h>

#include "convert.h"

/* One channel's parameters, for unsigned codes. */
typedef struct {
    float scale, low, high;
    int32_t zero_point;
    int bytes, flip;
} channel;

#if defined(__aarch64__) || defined(_M_ARM64) || defined(_M_ARM64EC)

#include <arm_neon.h>

int aq_has_vectors(void) { return 1; }

static inline uint16x4_t quantize_4(const float *values, const channel *c, float32x4_t *most) {
    float32x4_t q = vdivq_f32(vld1q_f32(values), vdupq_n_f32(c->scale));
    q = vminq_f32(vmaxq_f32(q, vdupq_n_f32(c->low)), vdupq_n_f32(c->high));
    *most = vmaxq_f32(*most, q); /* NEON's minimum and maximum keep a NaN */
    int32x4_t codes = vaddq_s32(vcvtnq_s32_f32(q), vdupq_n_s32(c->zero_point));
    return vmovn_u32(vreinterpretq_u32_s32(codes));
}

static size_t quantize_vectors(channel c, const float *values, char *codes, size_t count, int *ok) {
    float32x4_t most = vdupq_n_f32(0), other = vdupq_n_f32(0);
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        uint16x4_t low = quantize_4(values + i, &c, &most);
        uint16x4_t high = quantize_4(values + i + 4, &c, &other);
        uint16x8_t eight = veorq_u16(vcombine_u16(low, high), vdupq_n_u16((uint16_t)c.flip));
        if (c.bytes == 1) vst1_u8((uint8_t *)codes + i, vmovn_u16(eight));
        else vst1q_u16((uint16_t *)codes + i, eight);
    }
    most = vmaxq_f32(most, other);
    if (!vminvq_u32(vceqq_f32(most, most))) *ok = 0;
    return i;
}

static inline void dequantize_4(uint16x4_t codes, const channel *c, float *values) {
    int32x4_t wide = vreinterpretq_s32_u32(vmovl_u16(codes));
    float32x4_t steps = vcvtq_f32_s32(vsubq_s32(wide, vdupq_n_s32(c->zero_point)));
    vst1q_f32(values, vmulq_f32(steps, vdupq_n_f32(c->scale)));
}

static size_t dequantize_vectors(channel c, const char *codes, float *values, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        uint16x8_t eight;
        if (c.bytes == 1) eight = vmovl_u8(vld1_u8((const uint8_t *)codes + i));
        else eight = vld1q_u16((const uint16_t *)codes + i);
        eight = veorq_u16(eight, vdupq_n_u16((uint16_t)c.flip));
        dequantize_4(vget_low_u16(eight), &c, values + i);
        dequantize_4(vget_high_u16(eight), &c, values + i + 4);
    }
    return i;
}

#elif defined(__x86_64__) || defined(_M_X64)

#include <immintrin.h>

#if defined(__GNUC__) || defined(__clang__)
#define AVX2 __attribute__((target("avx2")))
#else
#define AVX2 /* MSVC takes any intrinsic in any function */
#endif

#if !defined(__GNUC__) && !defined(__clang__)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
enum { AVX2_FEATURE = 40 }; /* PF_AVX2_INSTRUCTIONS_AVAILABLE, which older SDKs lack */
int aq_has_vectors(void) { return IsProcessorFeaturePresent(AVX2_FEATURE) != 0; }
#else
#include <cpuid.h>
/* In a library that Zig has linked, __builtin_cpu_supports finds no features. */
int aq_has_vectors(void) {
    enum { SAVES_YMM = 6 };
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE) || !(c & bit_AVX)) return 0;
    if (!(c & bit_FMA)) return 0; /* vectorising.h uses it, and a virtual machine may hide it */
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & SAVES_YMM) != SAVES_YMM) return 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}
#endif

/* A macro, since mingw does not align the stack for a 256-bit argument. */
#define QUANTIZE_8(name, from)                                                                     \
    q = _mm256_div_ps(_mm256_loadu_ps(from), scale);                                               \
    nans = _mm256_or_ps(nans, _mm256_cmp_ps(q, q, _CMP_UNORD_Q));                                  \
    q = _mm256_min_ps(_mm256_max_ps(q, low), high);                                                \
    __m256i name = _mm256_add_epi32(_mm256_cvtps_epi32(q), zero_point)

AVX2 static size_t divide_vectors(channel c, const float *values, char *codes, size_t count,
                                  int *ok) {
    __m256 scale = _mm256_set1_ps(c.scale), low = _mm256_set1_ps(c.low);
    __m256 high = _mm256_set1_ps(c.high), nans = _mm256_setzero_ps(), q;
    __m256i zero_point = _mm256_set1_epi32(c.zero_point), flip = _mm256_set1_epi16((short)c.flip);
    size_t i = 0;
    for (; i + 16 <= count; i += 16) {
        QUANTIZE_8(first, values + i);
        QUANTIZE_8(second, values + i + 8);
        /* Packing works on each half alone, so the middle quarters have to change places. */
        __m256i words = _mm256_permute4x64_epi64(_mm256_packus_epi32(first, second), 0xD8);
        words = _mm256_xor_si256(words, flip);
        if (c.bytes == 1) {
            __m128i upper = _mm256_extracti128_si256(words, 1);
            __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), upper);
            _mm_storeu_si128((__m128i *)(codes + i), bytes);
        } else {
            _mm256_storeu_si256((__m256i *)(codes + 2 * i), words);
        }
    }
    if (_mm256_movemask_ps(nans)) *ok = 0;
    _mm256_zeroupper();
    return i;
}

/* A division takes as long as all the rest, so bytes are first tried by the reciprocal, as codes
 * with 16 bits of fraction. In a code's range that is under 4 of those units from the quotient.
 * A block is divided after all if a value is within MARGIN of a tie, is NaN, or overflows. */
enum { ONE = 1 << 16, MARGIN = 8 };

#define ESTIMATE_8(name, from)                                                                     \
    fixed = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(from), factor));                      \
    fixed = _mm256_add_epi32(fixed, bias);                                                         \
    nearest = _mm256_min_epu16(nearest, fixed);                                                    \
    least = _mm256_min_epi32(least, fixed);                                                        \
    __m256i name = _mm256_srai_epi32(fixed, 16)

AVX2 static size_t quantize_vectors(channel c, const float *values, char *codes, size_t count,
                                    int *ok) {
    int is_usual = c.bytes == 1 && c.zero_point >= 0 && c.zero_point <= 0xFF;
    if (!is_usual || !(c.scale > 1e-30f && c.scale < 1e30f))
        return divide_vectors(c, values, codes, count, ok);
    __m256 factor = _mm256_set1_ps((float)ONE / c.scale);
    __m256i bias = _mm256_set1_epi32(c.zero_point * ONE + ONE / 2 + MARGIN), fixed;
    __m256i flip = _mm256_set1_epi8((char)c.flip), order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    size_t i = 0;
    for (; i + 32 <= count; i += 32) {
        __m256i nearest = _mm256_set1_epi32(ONE - 1), least = _mm256_setzero_si256();
        ESTIMATE_8(first, values + i);
        ESTIMATE_8(second, values + i + 8);
        ESTIMATE_8(third, values + i + 16);
        ESTIMATE_8(fourth, values + i + 24);
        __m256i tied = _mm256_cmpgt_epi32(_mm256_set1_epi32(2 * MARGIN), nearest);
        __m256i lost = _mm256_cmpgt_epi32(_mm256_set1_epi32(INT32_MIN / 2), least);
        if (_mm256_movemask_epi8(_mm256_or_si256(tied, lost))) {
            divide_vectors(c, values + i, codes + i, 32, ok);
            continue;
        }
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(first, second),
                                            _mm256_packs_epi32(third, fourth));
        bytes = _mm256_xor_si256(_mm256_permutevar8x32_epi32(bytes, order), flip);
        _mm256_storeu_si256((__m256i *)(codes + i), bytes);
    }
    return i + divide_vectors(c, values + i, codes + i, count - i, ok);
}

AVX2 static size_t dequantize_vectors(channel c, const char *codes, float *values, size_t count) {
    __m256 scale = _mm256_set1_ps(c.scale);
    __m256i zero_point = _mm256_set1_epi32(c.zero_point), flip = _mm256_set1_epi32(c.flip), wide;
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        const __m128i *from = (const __m128i *)(codes + i * c.bytes);
        if (c.bytes == 1) wide = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
        else wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(from));
        wide = _mm256_sub_epi32(_mm256_xor_si256(wide, flip), zero_point);
        _mm256_storeu_ps(values + i, _mm256_mul_ps(_mm256_cvtepi32_ps(wide), scale));
    }
    _mm256_zeroupper();
    return i;
}

#else

int aq_has_vectors(void) { return 0; }
#define quantize_vectors(c, values, codes, count, ok) 0
#define dequantize_vectors(c, codes, values, count) 0

#endif

static channel channel_of(const aq_coding *coding, size_t run) {
    size_t index = run % coding->channels;
    int32_t top = coding->bytes == 1 ? 0xFF : 0xFFFF, flip = coding->is_signed ? top / 2 + 1 : 0;
    int32_t zero_point = coding->zero_points[index] + flip;
    channel c = {coding->scales[index], (float)-zero_point, (float)(top - zero_point), zero_point,
                 coding->bytes, flip};
    return c;
}

static int quantize_run(channel c, int vectors, const float *values, char *codes, size_t count) {
    const float whole = 12582912.0f; /* floats of this size have no fraction, so adding rounds */
    int ok = 1;
    for (size_t i = vectors ? quantize_vectors(c, values, codes, count, &ok) : 0; i < count; i++) {
        float q = values[i] / c.scale;
        if (q != q) return 0;
        q = q < c.low ? c.low : q;
        q = q > c.high ? c.high : q;
        int32_t code = ((int32_t)(float)(q + whole) - (int32_t)whole + c.zero_point) ^ c.flip;
        if (c.bytes == 1) ((uint8_t *)codes)[i] = (uint8_t)code;
        else ((uint16_t *)codes)[i] = (uint16_t)code;
    }
    return ok;
}

int aq_quantize(const aq_coding *coding, const void *values, void *codes, size_t count) {
    size_t run = coding->channels == 1 ? count : coding->run;
    for (size_t at = 0; at < count; at += run)
        if (!quantize_run(channel_of(coding, at / run), coding->vectors, (const float *)values + at,
                          (char *)codes + at * coding->bytes, run))
            return 0;
    return 1;
}

static void dequantize_run(channel c, int vectors, const char *codes, float *values, size_t count) {
    for (size_t i = vectors ? dequantize_vectors(c, codes, values, count) : 0; i < count; i++) {
        int32_t code = c.bytes == 1 ? ((const uint8_t *)codes)[i] : ((const uint16_t *)codes)[i];
        values[i] = (float)((code ^ c.flip) - c.zero_point) * c.scale;
    }
}

void aq_dequantize(const aq_coding *coding, const void *codes, void *values, size_t count) {
    size_t run = coding->channels == 1 ? count : coding->run;
    for (size_t at = 0; at < count; at += run)
        dequantize_run(channel_of(coding, at / run), coding->vectors,
                       (const char *)codes + at * coding->bytes, (float *)values + at, run);
}

/* Compilers turn these three into vector loops by themselves. */
int aq_has_no_nan(const void *values, size_t count) {
    uint32_t seen = 0; /* only a NaN's bits, without the sign, are more than infinity's */
    for (size_t i = 0; i < count; i++)
        seen |= 0x7F800000u - (((const uint32_t *)values)[i] << 1 >> 1);
    return !(seen >> 31);
}

int aq_fits_32_bits(const void *wide, size_t count, int is_signed) {
    uint64_t shift = is_signed ? 0x80000000u : 0, seen = 0;
    for (size_t i = 0; i < count; i++) seen |= ((const uint64_t *)wide)[i] + shift;
    return !(seen >> 32);
}

int aq_narrow(const void *wide, void *narrow, size_t count, int is_signed) {
    uint64_t shift = is_signed ? 0x80000000u : 0, seen = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t value = ((const uint64_t *)wide)[i];
        seen |= value + shift;
        ((uint32_t *)narrow)[i] = (uint32_t)value;
    }
    return !(seen >> 32);
}

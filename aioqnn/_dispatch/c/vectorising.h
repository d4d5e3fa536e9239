/* For loops that are written plainly, for compilers to vectorise.
 *
 * Every ARM64 has NEON, but on x86-64 a compiler uses AVX2 only where it is told to. So such a loop
 * is compiled twice, from a macro or an AQ_INLINE function. The copy that is marked AQ_VECTORS may
 * run only if aq_has_vectors(). */
#ifndef AQ_VECTORISING_H
#define AQ_VECTORISING_H

#if defined(__GNUC__) || defined(__clang__)
#define AQ_INLINE static inline __attribute__((always_inline))
#else
#define AQ_INLINE static __forceinline
#endif

#if defined(__x86_64__) && (defined(__GNUC__) || defined(__clang__)) && !defined(_M_ARM64EC)
#define AQ_VECTORS __attribute__((target("avx2,fma")))
#else
#define AQ_VECTORS
#endif

#endif

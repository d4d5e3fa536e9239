/* Included first when MinGW builds the backend: what its POSIX headers lack. */
#include <process.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

/* Its condition variables wait by the wall clock only. */
#undef CLOCK_MONOTONIC
#define CLOCK_MONOTONIC CLOCK_REALTIME

static inline int rand_r(unsigned *seed) {
    *seed = *seed * 1664525u + 1013904223u;
    return (int)(*seed >> 1);
}

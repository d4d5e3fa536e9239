/* Threads, locks, the clock and the wake-up socket, on POSIX and Win32. */
#ifndef AQ_PLATFORM_H
#define AQ_PLATFORM_H

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <winsock2.h>
#include <process.h>
#include <windows.h>
#else
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>
#include <sys/socket.h>
#include <time.h>
#endif
#include <stddef.h>
#include <stdint.h>

#define AQ_SECOND 1000000000

#ifdef _WIN32

typedef SRWLOCK aq_mutex;
typedef CONDITION_VARIABLE aq_cond;
typedef HANDLE aq_thread;
#define AQ_MUTEX_INIT SRWLOCK_INIT
#define AQ_THREAD(name, argument) unsigned __stdcall name(void *argument)
typedef unsigned(__stdcall *aq_thread_main)(void *);

static inline int64_t aq_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * AQ_SECOND +
           ticks.QuadPart % rate.QuadPart * AQ_SECOND / rate.QuadPart;
}

static inline void aq_mutex_init(aq_mutex *mutex) { InitializeSRWLock(mutex); }
static inline void aq_lock(aq_mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static inline void aq_unlock(aq_mutex *mutex) { ReleaseSRWLockExclusive(mutex); }
static inline void aq_cond_init(aq_cond *cond) { InitializeConditionVariable(cond); }
static inline void aq_notify(aq_cond *cond) { WakeAllConditionVariable(cond); }

/* A deadline of 0 is none. */
static inline void aq_wait(aq_cond *cond, aq_mutex *mutex, int64_t deadline) {
    int64_t left = deadline - aq_now();
    DWORD milliseconds = !deadline ? INFINITE : left > 0 ? (DWORD)(left / 1000000 + 1) : 0;
    SleepConditionVariableSRW(cond, mutex, milliseconds, 0);
}

static inline int aq_thread_start(aq_thread *thread, aq_thread_main run, void *argument) {
    *thread = (HANDLE)_beginthreadex(NULL, 8 << 20, run, argument,
                                     STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return *thread != NULL;
}

static inline void aq_thread_join(aq_thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

static inline void aq_yield(void) { SwitchToThread(); }
static inline void aq_send(uint64_t socket) { send((SOCKET)socket, "", 1, 0); }

#else

/* Neither these nor Win32's hold anything outside their own bytes, so none is ever destroyed. */
typedef pthread_mutex_t aq_mutex;
typedef pthread_cond_t aq_cond;
typedef pthread_t aq_thread;
#define AQ_MUTEX_INIT PTHREAD_MUTEX_INITIALIZER
#define AQ_THREAD(name, argument) void *name(void *argument)
typedef void *(*aq_thread_main)(void *);

static inline int64_t aq_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * AQ_SECOND + now.tv_nsec;
}

static inline void aq_mutex_init(aq_mutex *mutex) { pthread_mutex_init(mutex, NULL); }
static inline void aq_lock(aq_mutex *mutex) { pthread_mutex_lock(mutex); }
static inline void aq_unlock(aq_mutex *mutex) { pthread_mutex_unlock(mutex); }
static inline void aq_notify(aq_cond *cond) { pthread_cond_broadcast(cond); }

static inline void aq_cond_init(aq_cond *cond) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* A deadline of 0 is none. */
static inline void aq_wait(aq_cond *cond, aq_mutex *mutex, int64_t deadline) {
    struct timespec until = {deadline / AQ_SECOND, deadline % AQ_SECOND};
    if (deadline) pthread_cond_timedwait(cond, mutex, &until);
    else pthread_cond_wait(cond, mutex);
}

static inline int aq_thread_start(aq_thread *thread, aq_thread_main run, void *argument) {
    return pthread_create(thread, NULL, run, argument) == 0;
}

static inline void aq_thread_join(aq_thread thread) { pthread_join(thread, NULL); }

static inline void aq_yield(void) { sched_yield(); }
static inline void aq_send(uint64_t socket) { send((int)socket, "", 1, MSG_NOSIGNAL); }

#endif
#endif

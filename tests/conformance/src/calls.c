/* The lock, and the way in and out of every provider function. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "conformance.h"

Settings settings = {.depth = 8, .width = 8, .sweep = 1, .journaling = 1};
Gauges gauges;
Call *calls; /* oldest first */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed;
static pid_t owner;

__attribute__((constructor)) static void initialize(void) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&changed, &attributes);
    owner = getpid();
}

void lock(void) { pthread_mutex_lock(&mutex); }
void unlock(void) { pthread_mutex_unlock(&mutex); }
void wake(void) { pthread_cond_broadcast(&changed); }

int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* Wait for a wake(), or until a time if it is not 0. */
void await_change(int64_t until) {
    struct timespec time = {until / 1000000, until % 1000000 * 1000};
    if (until) pthread_cond_timedwait(&changed, &mutex, &time);
    else pthread_cond_wait(&changed, &mutex);
}

void track(Call *call, const char *name, Handle handle) {
    static int64_t last_id;
    *call = (Call){.id = ++last_id, .name = name};
    Call **end = &calls;
    while (*end) end = &(*end)->next;
    *end = call;
    journal_begin(call, handle);
}

void untrack(Call *call) {
    Call **link = &calls;
    while (*link != call) link = &(*link)->next;
    *link = call->next;
    journal_end(call);
    wake();
}

/* A trigger has to overlap the call that it stops. */
static bool counts(const Call *call) { return strcmp(call->name, "signalTrigger") != 0; }

void enter(Call *call, const char *name, Kind kind, Handle handle) {
    if (getpid() != owner) { /* the real library would hang, and no count would reach the test */
        fprintf(stderr, "conformance: %s was called in a forked child\n", name);
        _exit(70);
    }
    lock();
    track(call, name, handle);
    if (counts(call) && ++gauges.calls > gauges.most_calls) gauges.most_calls = gauges.calls;
    if (kind == NOTHING || (kind == LOG && !handle)) return;
    call->object = find(call, kind, handle);
    if (!call->object) return;
    call->object->uses++;
    Object *context = context_of(call->object);
    if (context && context->callers++) breach(call, "overlap", 0);
}

/* Meet the hold, delay or failure that the test set for this function. True: go on. */
bool admit(Call *call) {
    if (!call->status) inject_failure(call, "*");
    pass(call, call->name);
    check_alive(call, call->object);
    return !call->status;
}

Status leave(Call *call) {
    drop_signal(call);
    drop_profile(call);
    if (call->object) {
        call->object->uses--;
        Object *context = context_of(call->object);
        if (context) context->callers--;
    }
    if (counts(call)) gauges.calls--;
    untrack(call);
    unlock();
    return call->status;
}

/* The threads that call QNN, and waking the event loop when they have results. */
#include "core.h"

typedef uint64_t (*execute_fn)(void *, aq_tensor *, uint32_t, aq_tensor *, uint32_t, void *,
                               void *);
typedef void (*notify_fn)(void *, uint64_t);
typedef uint64_t (*execute_async_fn)(void *, aq_tensor *, uint32_t, aq_tensor *, uint32_t, void *,
                                     void *, notify_fn, void *);
typedef struct { uint32_t option; uint64_t microseconds; } signal_config;
typedef uint64_t (*set_config_fn)(void *, const signal_config **);

enum { SIGNAL_TIMEOUT = 2 };

/* Waking the loop takes a lane several microseconds, a tenth of a small graph's whole run. So when
 * at least BACKLOG jobs are queued and calls take less than BRIEF, the lanes leave that to the
 * notifier thread, which wakes the loop once every ROUND. Times are in nanoseconds. */
enum { BACKLOG = 4, BRIEF = 250000, ROUND = 500000 };

/* After a BRIEF call the next one usually comes within SPIN, and putting a lane to sleep and waking
 * it again would cost a fifth of that call. So the lane spins for this long before it sleeps. */
enum { SPIN = 150000 };

/* Spinning hurts when other threads want the processor: a lane that yields waits for all their time
 * slices, while one that sleeps is woken at once. So after a yield that took longer than
 * TIME_SLICE, no lane spins for BACK_OFF times as long as that yield took. */
enum { TIME_SLICE = 1000000, BACK_OFF = 100, LONGEST_SLICE = 50000000 };

static int64_t code_of(uint64_t status) {
    return (int64_t)(status & 0xFFFF ? status & 0xFFFF : status >> 1);
}

/* An idle lane that the caller is to notify, if there is work for one. The first is preferred
 * so that a lone caller keeps meeting the same warm thread. */
aq_worker *aq_claim_lane(aq_core *core) {
    if (!core->returned.head && !aq_choose(core) && !aq_choose_conversion(core)) return NULL;
    for (aq_worker *lane = core->workers; lane < core->workers + core->threads; lane++) {
        if (lane->idle) {
            lane->idle = 0;
            return lane;
        }
    }
    return NULL;
}

/* Whether results wait and nobody has woken the loop for them yet. If so, the caller must. */
int aq_claim_wake(aq_core *core) {
    if (!core->done.head || core->woken) return 0;
    return core->woken = 1;
}

static int leave_to_notifier(aq_core *core, const aq_job *next) {
    if (!core->done.head || core->woken || !core->brief || core->queued < BACKLOG) return 0;
    if (core->done.tail->priority > next->priority) return 0;
    if (next->picked - core->done.head->picked > 2 * ROUND) return 0; /* coarse timers: Windows */
    aq_worker *notifier = core->workers + core->threads;
    if (notifier->idle) aq_notify(&notifier->work);
    notifier->idle = 0;
    return core->put_off = 1;
}

AQ_THREAD(aq_notifier, worker) {
    aq_worker *self = worker;
    aq_core *core = self->core;
    aq_lock(&core->lock);
    while (!core->stopping) {
        if (aq_claim_wake(core)) {
            aq_unlock(&core->lock);
            aq_send(core->socket);
            aq_lock(&core->lock);
            continue;
        }
        self->idle = !core->put_off;
        core->put_off = 0;
        aq_wait(&self->work, &core->lock, self->idle ? 0 : aq_now() + ROUND);
    }
    aq_unlock(&core->lock);
    return 0;
}

/* executeAsync's callback. It runs on the backend's thread, perhaps before the call returns. */
static void notified(void *parameter, uint64_t status) {
    aq_job *job = parameter;
    aq_core *core = job->core;
    aq_lock(&core->lock);
    job->result.finished = aq_now();
    job->result.status = code_of(status);
    job->notified = 1;
    if (job->state == AQ_AWAITING) {
        job->state = AQ_RETURNED;
        aq_append(&core->returned, job);
        aq_worker *lane = aq_claim_lane(core);
        if (lane) aq_notify(&lane->work);
    }
    aq_unlock(&core->lock);
}

static void *profile_of(const aq_job *job) { return job->slot->handles.profiles[job->profile]; }

static void *armed_signal(const aq_core *core, const aq_job *job) {
    void *signal = job->slot->handles.signals[job->signal];
    if (job->signal != AQ_TIMEOUT) return signal;
    signal_config config = {SIGNAL_TIMEOUT, (uint64_t)(job->deadline - job->picked) / 1000 + 1};
    const signal_config *configs[] = {&config, NULL};
    set_config_fn set_config = (set_config_fn)core->functions.signal_set_config;
    return set_config && !set_config(signal, configs) ? signal : NULL;
}

static uint64_t call(const aq_core *core, aq_job *job) {
    const aq_plan *plan = job->plan;
    aq_tensor *inputs = job->link->tensors, *outputs = inputs + plan->inputs;
    void *signal = armed_signal(core, job);
    job->result.started = aq_now();
    if (job->asynchronous)
        return ((execute_async_fn)core->functions.execute_async)(
            plan->graph, inputs, plan->inputs, outputs, plan->outputs, profile_of(job), signal,
            notified, job);
    return ((execute_fn)core->functions.execute)(plan->graph, inputs, plan->inputs, outputs,
                                                 plan->outputs, profile_of(job), signal);
}

/* Call QNN for a job, or with `returned` finish one whose executeAsync callback has come.
 * Entered without the lock and left with it. */
static void serve(aq_core *core, aq_job *job, int returned) {
    aq_context_queue *context = job->plan->context_queue;
    if (returned) {
        aq_lock(&core->lock);
    } else {
        uint64_t status = call(core, job);
        int64_t now = aq_now();
        aq_lock(&core->lock);
        if (status || !job->asynchronous) {
            job->result.finished = now;
            job->result.status = code_of(status);
        } else if (!job->notified) {
            job->state = AQ_AWAITING;
            context->calling = 0;
            return;
        }
        job->state = AQ_RETURNED;
    }
    if (profile_of(job) && !job->result.status && !job->cancelled) {
        aq_unlock(&core->lock);
        aq_copy_events(&core->functions, profile_of(job), &job->result);
        aq_lock(&core->lock);
    }
    if (!returned) context->calling = 0;
    core->brief = job->result.finished - job->result.started < BRIEF;
    aq_finish(core, job);
}

AQ_THREAD(aq_lane, worker) {
    aq_worker *self = worker;
    aq_core *core = self->core;
    int64_t spin_until = 0;
    aq_lock(&core->lock);
    while (!core->stopping) {
        aq_job *job = core->returned.head;
        int returned = job != NULL;
        if (returned) aq_remove(&core->returned, job);
        else job = aq_start(core);
        int wake = !(job && leave_to_notifier(core, job)) && aq_claim_wake(core);
        int converts = !job && (job = aq_start_conversion(core)) != NULL;
        self->idle = !job;
        if (!job && !wake && aq_now() >= spin_until) {
            aq_wait(&self->work, &core->lock, 0);
            continue;
        }
        aq_worker *other = job ? aq_claim_lane(core) : NULL;
        aq_unlock(&core->lock);
        if (other) aq_notify(&other->work);
        if (wake) aq_send(core->socket);
        if (converts) {
            aq_convert(core, job);
            spin_until = 0;
        } else if (job) {
            serve(core, job, returned);
            int64_t now = aq_now();
            spin_until = core->brief && now > core->crowded_until ? now + SPIN : 0;
        } else if (aq_now() >= spin_until) { /* it only had the loop to wake */
            aq_lock(&core->lock);
        } else {
            int64_t before = aq_now();
            aq_yield();
            int64_t took = aq_now() - before;
            aq_lock(&core->lock);
            if (took > LONGEST_SLICE) took = LONGEST_SLICE;
            if (took > TIME_SLICE) core->crowded_until = before + BACK_OFF * took;
        }
    }
    aq_unlock(&core->lock);
    return 0;
}

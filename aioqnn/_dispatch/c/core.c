/* The calls that Python makes. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

enum { MEMORY_HANDLE = 1 };

int64_t aq_clock(void) { return aq_now(); }

size_t aq_context_queue_size(void) { return sizeof(aq_context_queue); }

size_t aq_job_size(uint32_t tensors) { return sizeof(aq_job) + tensors * sizeof(aq_tensor); }

aq_core *aq_create(const aq_functions *functions, const aq_handles *slots, int slot_count,
                   int lanes, int limit, int starvation_limit, uint64_t socket) {
    aq_core *core = calloc(1, sizeof *core);
    if (!core) return NULL;
    core->functions = *functions;
    core->socket = socket;
    core->lanes = lanes;
    core->limit = limit;
    core->threads = limit + AQ_CONVERTERS;
    core->starvation_limit = starvation_limit;
    core->slot_count = slot_count;
    core->slots = calloc((size_t)slot_count, sizeof *core->slots);
    core->workers = calloc((size_t)core->threads + 1, sizeof *core->workers);
    if (!core->slots || !core->workers) {
        aq_destroy(core);
        return NULL;
    }
    for (int i = 0; i < slot_count; i++) core->slots[i].handles = slots[i];
    aq_mutex_init(&core->lock);
    aq_cond_init(&core->quiet);
    for (int i = 0; i <= core->threads; i++) {
        aq_worker *worker = &core->workers[i];
        worker->core = core;
        aq_cond_init(&worker->work);
        aq_thread_main run = i < core->threads ? aq_lane : aq_notifier;
        worker->started = aq_thread_start(&worker->thread, run, worker);
        if (!worker->started) {
            aq_stop(core);
            aq_destroy(core);
            return NULL;
        }
    }
    return core;
}

void aq_stop(aq_core *core) {
    aq_lock(&core->lock);
    core->stopping = 1;
    aq_unlock(&core->lock);
    for (aq_worker *worker = core->workers; worker <= core->workers + core->threads; worker++) {
        if (!worker->started) continue;
        aq_notify(&worker->work);
        aq_thread_join(worker->thread);
        worker->started = 0;
    }
}

void aq_destroy(aq_core *core) {
    free(core->slots);
    free(core->workers);
    free(core);
}

/* Unlock the core, and wake an idle lane if there is now a job for one. */
static void publish(aq_core *core) {
    aq_worker *lane = aq_claim_lane(core);
    aq_unlock(&core->lock);
    if (lane) aq_notify(&lane->work);
}

/* Wake the event loop if results wait for it. The byte is sent under the lock, because any thread
 * may be here and the socket is closed after aq_stop. */
static void wake_loop(aq_core *core) {
    if (!core->stopping && aq_claim_wake(core)) aq_send(core->socket);
}

void aq_prepare(void *memory_for_job, const aq_plan *plan, int64_t number, int64_t ticket,
                int priority, int64_t deadline, int profile, int asynchronous, int signal,
                const void *addresses, void **memory) {
    aq_job *job = memory_for_job;
    uint32_t count = plan->inputs + plan->outputs;
    job->plan = plan;
    job->link = job;
    job->priority = priority;
    job->profile = profile;
    job->deadline = deadline;
    job->asynchronous = asynchronous;
    job->signal = signal;
    job->ticket = ticket;
    job->result.number = number;
    memcpy(job->tensors, plan->tensors, count * sizeof(aq_tensor));
    for (uint32_t i = 0; i < count; i++) {
        aq_tensor *tensor = &job->tensors[i];
        memcpy(&tensor->data, (const char *)addresses + i * sizeof(void *), sizeof(void *));
        if (memory && memory[i]) {
            tensor->data = memory[i];
            tensor->memory_type = MEMORY_HANDLE;
        }
    }
}

void aq_link(void *job, void *then) { ((aq_job *)job)->then = then; }

void aq_submit(aq_core *core, void *memory_for_job) {
    aq_job *job = memory_for_job;
    aq_lock(&core->lock);
    job->core = core;
    if (job->state == AQ_NEW && job->plan->epoch == core->epoch) {
        if (job->before) aq_queue_conversion(core, job);
        else aq_enqueue(core, job);
    } else if (job->state == AQ_NEW) {
        aq_complete(core, job, AQ_STALE);
        wake_loop(core);
    }
    publish(core);
}

static int is_running(const aq_job *job) {
    return job->state == AQ_AWAITING || (job->state == AQ_CALLING && !job->notified);
}

static int wants_trigger(const aq_job *job) {
    return is_running(job) && job->signal == AQ_ABORT && !job->triggered;
}

int aq_cancel(aq_core *core, void *memory_for_job) {
    aq_job *job = memory_for_job;
    aq_lock(&core->lock);
    if (job->state == AQ_QUEUED) aq_dequeue(core, job);
    if (job->state == AQ_TO_CONVERT) aq_remove(&core->to_convert[job->priority], job);
    if (job->state == AQ_QUEUED || job->state == AQ_TO_CONVERT || job->state == AQ_NEW) {
        aq_complete(core, job, AQ_DROPPED);
        wake_loop(core);
    }
    job->cancelled = 1;
    aq_end_chain(core, job);
    int wanted = wants_trigger(job);
    publish(core);
    return wanted;
}

int aq_withdraw(aq_core *core, void *memory_for_job) {
    aq_job *job = memory_for_job;
    aq_lock(&core->lock);
    int waits = job->state == AQ_QUEUED && job->link == job && aq_choose(core) != job;
    if (waits) {
        aq_fifo *fifo = &((aq_context_queue *)job->plan->context_queue)->fifos[job->priority];
        int overtaken = fifo->overtaken;
        aq_dequeue(core, job);
        fifo->overtaken = overtaken;
        aq_complete(core, job, AQ_DROPPED);
        wake_loop(core);
    }
    publish(core);
    return waits;
}

int aq_pin(aq_core *core, void *memory_for_job) {
    aq_job *job = memory_for_job;
    int pinned = -1;
    aq_lock(&core->lock);
    if (wants_trigger(job)) {
        job->triggered = job->slot->pinned = 1;
        core->pins++;
        pinned = (int)(job->slot - core->slots);
    }
    aq_unlock(&core->lock);
    return pinned;
}

int aq_is_running(aq_core *core, void *job) {
    aq_lock(&core->lock);
    int running = is_running(job);
    aq_unlock(&core->lock);
    return running;
}

int aq_running(aq_core *core, aq_result *results) {
    int count = 0;
    aq_lock(&core->lock);
    for (aq_slot *slot = core->slots; slot < core->slots + core->slot_count; slot++) {
        const aq_job *job = slot->job;
        if (!job) continue;
        /* A lane writes `result.started` without the lock, a moment after `picked`. */
        int64_t started = job->link == job ? job->picked : job->passed.started;
        results[count++] = (aq_result){job->result.number, 0, started, 0, 0, 0};
    }
    aq_unlock(&core->lock);
    return count;
}

void aq_unpin(aq_core *core, int slot) {
    aq_lock(&core->lock);
    core->slots[slot].pinned = 0;
    core->pins--;
    aq_notify(&core->quiet);
    publish(core);
}

int aq_finished(aq_core *core, aq_result *results, int capacity) {
    int count = 0;
    aq_lock(&core->lock);
    for (aq_job *job = core->done.head; job && count < capacity; job = job->next)
        results[count++] = job->result;
    aq_unlock(&core->lock);
    return count;
}

int aq_passed(void *memory_for_job, aq_result *results) {
    aq_job *job = memory_for_job;
    int count = 0;
    for (aq_job *link = job; link != job->link; link = link->then) results[count++] = link->passed;
    return count;
}

int aq_forget(aq_core *core, int count) {
    aq_lock(&core->lock);
    for (; count > 0 && core->done.head; count--) {
        aq_job *job = core->done.head;
        free((void *)(uintptr_t)job->result.events);
        for (aq_job *link = job; link != job->link; link = link->then)
            free((void *)(uintptr_t)link->passed.events);
        aq_remove(&core->done, job);
    }
    core->woken = 0;
    wake_loop(core); /* the rest waits for the loop's next turn */
    aq_unlock(&core->lock);
    return aq_log_has_lines();
}

int aq_hold(aq_core *core, void *context_queue, int64_t deadline) {
    aq_context_queue *context = context_queue;
    int busy;
    aq_lock(&core->lock);
    ++*(context ? &context->holds : &core->holds);
    core->holders++;
    while ((busy = context ? context->running : core->running + core->pins) &&
           (!deadline || aq_now() < deadline))
        aq_wait(&core->quiet, &core->lock, deadline);
    core->holders--;
    aq_unlock(&core->lock);
    if (busy) aq_release(core, context);
    return !busy;
}

void aq_release(aq_core *core, void *context_queue) {
    aq_context_queue *context = context_queue;
    aq_lock(&core->lock);
    --*(context ? &context->holds : &core->holds);
    publish(core);
}

void aq_invalidate(aq_core *core, uint32_t epoch) {
    aq_lock(&core->lock);
    aq_end_epoch(core, epoch);
    wake_loop(core);
    aq_unlock(&core->lock);
}

aq_counts aq_count(aq_core *core) {
    aq_lock(&core->lock);
    aq_counts counts = {core->queued, core->running, core->busy, core->epoch};
    aq_unlock(&core->lock);
    return counts;
}

/* Which job runs next. ../python_queue.py has the same rules. */
#include "core.h"

enum { RESTARTED = 1007, FATAL = 1011 };

static void insert_after(aq_list *list, aq_job *previous, aq_job *job) {
    job->previous = previous;
    job->next = previous ? previous->next : list->head;
    *(previous ? &previous->next : &list->head) = job;
    *(job->next ? &job->next->previous : &list->tail) = job;
}

void aq_append(aq_list *list, aq_job *job) { insert_after(list, list->tail, job); }

void aq_remove(aq_list *list, aq_job *job) {
    *(job->previous ? &job->previous->next : &list->head) = job->next;
    *(job->next ? &job->next->previous : &list->tail) = job->previous;
}

void aq_enqueue(aq_core *core, aq_job *job) {
    aq_context_queue *context = job->plan->context_queue;
    aq_list *jobs = &context->fifos[job->priority].jobs;
    /* A call that is submitted again keeps its ticket, and with it its place. */
    aq_job *previous = jobs->tail;
    while (previous && previous->ticket > job->ticket) previous = previous->previous;
    insert_after(jobs, previous, job);
    job->state = AQ_QUEUED;
    core->queued++;
    if (!context->queued++) {
        context->next = core->contexts;
        core->contexts = context;
    }
}

void aq_queue_conversion(aq_core *core, aq_job *job) {
    job->state = AQ_TO_CONVERT;
    aq_append(&core->to_convert[job->priority], job);
}

void aq_dequeue(aq_core *core, aq_job *job) {
    aq_context_queue *context = job->plan->context_queue;
    aq_fifo *fifo = &context->fifos[job->priority];
    aq_remove(&fifo->jobs, job);
    if (!fifo->jobs.head) fifo->overtaken = 0;
    core->queued--;
    if (!--context->queued) {
        aq_context_queue **link = &core->contexts;
        while (*link != context) link = &(*link)->next;
        *link = context->next;
    }
}

static aq_slot *free_slot(aq_core *core) {
    for (aq_slot *slot = core->slots; slot < core->slots + core->slot_count; slot++)
        if (!slot->job && !slot->pinned) return slot;
    return NULL;
}

static int is_open(const aq_context_queue *context) { return !context->calling && !context->holds; }

/* The highest priority among the chains that are under way, or 0. */
static int chain_priority(const aq_core *core) {
    int priority = AQ_PRIORITIES - 1;
    while (priority && !core->chains[priority]) priority--;
    return priority;
}

/* Whether a job of a priority below `above` has reached the starvation limit. */
static int is_any_overdue(const aq_core *core, int above) {
    for (aq_context_queue *context = core->contexts; context && above; context = context->next)
        for (int priority = 0; priority < above && is_open(context); priority++)
            if (context->fifos[priority].jobs.head &&
                context->fifos[priority].overtaken >= core->starvation_limit)
                return 1;
    return 0;
}

/* The job that could start now, if any. */
aq_job *aq_choose(aq_core *core) {
    if (!core->queued || core->holds || core->running >= core->limit || !free_slot(core))
        return NULL;
    int lowest = chain_priority(core);
    int overdue = is_any_overdue(core, lowest); /* if so, no new chain may begin */
    if (core->running >= core->lanes) /* the extra lane is for a job that outranks all others */
        for (aq_slot *slot = core->slots; slot < core->slots + core->slot_count; slot++)
            if (slot->job && slot->job->priority >= lowest) lowest = slot->job->priority + 1;
    aq_job *best = NULL;
    int best_claim = -1;
    for (aq_context_queue *context = core->contexts; context; context = context->next) {
        for (int priority = lowest; priority < AQ_PRIORITIES && is_open(context); priority++) {
            aq_job *job = context->fifos[priority].jobs.head;
            int starving = context->fifos[priority].overtaken >= core->starvation_limit;
            int claim = starving ? AQ_PRIORITIES : priority;
            if (!job || claim < best_claim || (overdue && job->then && !job->chain_begun)) continue;
            if (claim == best_claim && job->ticket > best->ticket) continue;
            best = job;
            best_claim = claim;
        }
    }
    return best;
}

/* Take the next job out of the queue and give it a slot. Jobs past their deadline are dropped. */
aq_job *aq_start(aq_core *core) {
    aq_job *job;
    while ((job = aq_choose(core))) {
        aq_dequeue(core, job);
        job->picked = aq_now();
        if (!job->deadline || job->picked < job->deadline) break;
        aq_complete(core, job, AQ_DROPPED);
    }
    if (!job) return NULL;
    aq_context_queue *context = job->plan->context_queue;
    if (!job->chain_begun) { /* a whole chain counts as overtaking the others once */
        for (aq_context_queue *other = core->contexts; other; other = other->next)
            for (int priority = 0; priority < job->priority && is_open(other); priority++)
                if (other->fifos[priority].jobs.head) other->fifos[priority].overtaken++;
        context->fifos[job->priority].overtaken = 0;
        job->chain_begun = job->then != NULL;
        core->chains[job->priority] += job->chain_begun;
    }
    context->calling = 1;
    context->running++;
    core->running++;
    job->state = AQ_CALLING;
    job->slot = free_slot(core);
    job->slot->job = job;
    return job;
}

void aq_end_chain(aq_core *core, aq_job *job) {
    core->chains[job->priority] -= job->chain_begun;
    job->chain_begun = 0;
}

void aq_complete(aq_core *core, aq_job *job, int64_t status) {
    aq_end_chain(core, job);
    job->state = AQ_DONE;
    job->result.status = status;
    aq_append(&core->done, job);
}

/* Queue a job that comes back to the queue, unless it was cancelled or the NPU restarted. */
void aq_resume(aq_core *core, aq_job *job) {
    if (job->cancelled) aq_complete(core, job, AQ_DROPPED);
    else if (job->plan->epoch != core->epoch) aq_complete(core, job, AQ_STALE);
    else aq_enqueue(core, job);
}

/* Queue a chain's next link, ahead of every job of its priority that has not begun. */
static void queue_next_link(aq_core *core, aq_job *job) {
    aq_result fresh = {job->result.number, 0, 0, 0, 0, 0};
    if (job->link == job) job->ticket += INT64_MIN;
    job->link->passed = job->result;
    job->result = fresh;
    job->link = job->link->then;
    job->plan = job->link->plan;
    job->notified = 0;
    aq_resume(core, job);
}

/* Free the slot of a job that has run, count its time, and send it on to its next step. */
void aq_finish(aq_core *core, aq_job *job) {
    job->slot->job = NULL;
    ((aq_context_queue *)job->plan->context_queue)->running--;
    core->running--;
    if (core->holders) aq_notify(&core->quiet);

    int64_t since = job->result.started; /* time that jobs share is counted once */
    for (aq_slot *slot = core->slots; slot < core->slots + core->slot_count; slot++)
        if (slot->job && slot->job->picked < since) since = slot->job->picked;
    if (since < core->busy_until) since = core->busy_until;
    if (since < job->result.finished) {
        core->busy += job->result.finished - since;
        core->busy_until = job->result.finished;
    }

    if (job->link->then && !job->result.status) queue_next_link(core, job);
    else if (job->after && !job->result.status && !job->cancelled) aq_queue_conversion(core, job);
    else aq_complete(core, job, job->result.status);
    if (job->result.status == RESTARTED || job->result.status == FATAL)
        aq_end_epoch(core, job->plan->epoch);
}

/* The NPU has restarted, so the handles of `epoch` are dead: complete every queued job as stale. */
void aq_end_epoch(aq_core *core, uint32_t epoch) {
    if (epoch != core->epoch) return;
    core->epoch++;
    while (core->contexts) {
        aq_fifo *fifo = core->contexts->fifos;
        while (!fifo->jobs.head) fifo++;
        aq_job *job = fifo->jobs.head;
        aq_dequeue(core, job);
        aq_complete(core, job, AQ_STALE);
    }
}

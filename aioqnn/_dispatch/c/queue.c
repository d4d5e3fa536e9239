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
    aq_gate *gate = job->plan->gate;
    aq_list *jobs = &gate->lines[job->rank].jobs;
    /* A call that is submitted again keeps its ticket, and with it its place. */
    aq_job *previous = jobs->tail;
    while (previous && previous->ticket > job->ticket) previous = previous->previous;
    insert_after(jobs, previous, job);
    job->state = AQ_QUEUED;
    core->queued++;
    if (!gate->queued++) {
        gate->next = core->gates;
        core->gates = gate;
    }
}

void aq_dequeue(aq_core *core, aq_job *job) {
    aq_gate *gate = job->plan->gate;
    aq_line *line = &gate->lines[job->rank];
    aq_remove(&line->jobs, job);
    if (!line->jobs.head) line->passed = 0;
    core->queued--;
    if (!--gate->queued) {
        aq_gate **link = &core->gates;
        while (*link != gate) link = &(*link)->next;
        *link = gate->next;
    }
}

static aq_seat *free_seat(aq_core *core) {
    for (aq_seat *seat = core->seats; seat < core->seats + core->seat_count; seat++)
        if (!seat->job && !seat->pinned) return seat;
    return NULL;
}

static int is_open(const aq_gate *gate) { return !gate->calling && !gate->holds; }

/* The highest rank of a chain that has begun. */
static int chain_rank(const aq_core *core) {
    int rank = AQ_RANKS - 1;
    while (rank && !core->chains[rank]) rank--;
    return rank;
}

/* Whether a job below that rank has had enough of waiting. */
static int is_any_overdue(const aq_core *core, int above) {
    for (aq_gate *gate = core->gates; gate && above; gate = gate->next)
        for (int rank = 0; rank < above && is_open(gate); rank++)
            if (gate->lines[rank].passed >= core->patience) return 1;
    return 0;
}

/* The job that could start now, if any. */
aq_job *aq_choose(aq_core *core) {
    if (!core->queued || core->holds || core->running >= core->limit || !free_seat(core))
        return NULL;
    int lowest = chain_rank(core);
    int overdue = is_any_overdue(core, lowest); /* chains that overlap would never let it in */
    if (core->running >= core->lanes) /* the extra lane is for a job that outranks all others */
        for (aq_seat *seat = core->seats; seat < core->seats + core->seat_count; seat++)
            if (seat->job && seat->job->rank >= lowest) lowest = seat->job->rank + 1;
    aq_job *best = NULL;
    int best_claim = -1;
    for (aq_gate *gate = core->gates; gate; gate = gate->next) {
        for (int rank = lowest; rank < AQ_RANKS && is_open(gate); rank++) {
            aq_job *job = gate->lines[rank].jobs.head;
            int claim = gate->lines[rank].passed >= core->patience ? AQ_RANKS : rank;
            if (!job || claim < best_claim || (overdue && job->then && !job->counted)) continue;
            if (claim == best_claim && job->ticket > best->ticket) continue;
            best = job;
            best_claim = claim;
        }
    }
    return best;
}

/* Take the next job out of the queue and seat it, dropping those that are past their deadline. */
aq_job *aq_start(aq_core *core) {
    aq_job *job;
    while ((job = aq_choose(core))) {
        aq_dequeue(core, job);
        job->picked = aq_now();
        if (!job->deadline || job->picked < job->deadline) break;
        aq_complete(core, job, AQ_DROPPED);
    }
    if (!job) return NULL;
    aq_gate *gate = job->plan->gate;
    if (!job->counted) { /* a chain passes others once */
        for (aq_gate *other = core->gates; other; other = other->next)
            for (int rank = 0; rank < job->rank && is_open(other); rank++)
                if (other->lines[rank].jobs.head) other->lines[rank].passed++;
        gate->lines[job->rank].passed = 0;
        job->counted = job->then != NULL;
        core->chains[job->rank] += job->counted;
    }
    gate->calling = 1;
    gate->running++;
    core->running++;
    job->state = AQ_CALLING;
    job->seat = free_seat(core);
    job->seat->job = job;
    return job;
}

void aq_uncount(aq_core *core, aq_job *job) {
    core->chains[job->rank] -= job->counted;
    job->counted = 0;
}

void aq_complete(aq_core *core, aq_job *job, int64_t status) {
    aq_uncount(core, job);
    job->state = AQ_DONE;
    job->result.status = status;
    aq_append(&core->done, job);
}

/* Queue a chain's next link, ahead of every job of its rank that has not begun. */
static void go_on(aq_core *core, aq_job *job) {
    aq_result fresh = {job->result.number, 0, 0, 0, 0, 0};
    if (job->link == job) job->ticket += INT64_MIN;
    job->link->passed = job->result;
    job->result = fresh;
    job->link = job->link->then;
    job->plan = job->link->plan;
    job->notified = 0;
    if (job->cancelled) aq_complete(core, job, AQ_DROPPED);
    else if (job->plan->epoch != core->epoch) aq_complete(core, job, AQ_STALE);
    else aq_enqueue(core, job);
}

/* A job that ran gives up its seat. */
void aq_finish(aq_core *core, aq_job *job) {
    job->seat->job = NULL;
    ((aq_gate *)job->plan->gate)->running--;
    core->running--;
    if (core->holders) aq_notify(&core->quiet);

    int64_t since = job->result.started; /* time that jobs share is counted once */
    for (aq_seat *seat = core->seats; seat < core->seats + core->seat_count; seat++)
        if (seat->job && seat->job->picked < since) since = seat->job->picked;
    if (since < core->busy_until) since = core->busy_until;
    if (since < job->result.finished) {
        core->busy += job->result.finished - since;
        core->busy_until = job->result.finished;
    }

    if (job->link->then && !job->result.status) go_on(core, job);
    else if (job->after && !job->result.status && !job->cancelled) aq_queue_conversion(core, job);
    else aq_complete(core, job, job->result.status);
    if (job->result.status == RESTARTED || job->result.status == FATAL)
        aq_end_epoch(core, job->plan->epoch);
}

/* The handles of `epoch` are dead: send back every job that would use one. */
void aq_end_epoch(aq_core *core, uint32_t epoch) {
    if (epoch != core->epoch) return;
    core->epoch++;
    while (core->gates) {
        aq_line *line = core->gates->lines;
        while (!line->jobs.head) line++;
        aq_job *job = line->jobs.head;
        aq_dequeue(core, job);
        aq_complete(core, job, AQ_STALE);
    }
}

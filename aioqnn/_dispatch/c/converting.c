/* A job's conversions, which a lane makes before it queues the job and after the device has run it.
 *
 * The job has no slot and no context meanwhile, so the device is free for others. There are
 * AQ_CONVERTERS more lanes than jobs may run, so converting never takes a lane that a job needs.
 *
 * A large tensor is converted in pieces, which the converters share while no other job waits. */
#include "core.h"

enum { PIECE = 1 << 17 }; /* elements: about as long to convert as a lane takes to wake */

void aq_add_conversions(void *memory_for_job, const aq_conversion *conversions, int before,
                        int after) {
    aq_job *job = memory_for_job;
    job->conversions = conversions;
    job->before = before;
    job->after = after;
}

/* Of the jobs that wait to be converted: the highest priority, or past the starvation limit the
 * oldest call. */
static aq_job *first_waiting(const aq_core *core) {
    aq_job *best = NULL;
    int starving = core->overtaken >= core->starvation_limit;
    for (int priority = 0; priority < AQ_PRIORITIES; priority++) {
        aq_job *job = core->to_convert[priority].head;
        if (job && (!best || !starving || job->ticket < best->ticket)) best = job;
    }
    return best;
}

/* The next job for a converter: one that waits, or else one whose pieces can be shared. */
aq_job *aq_choose_conversion(aq_core *core) {
    if (core->converting >= AQ_CONVERTERS) return NULL;
    aq_job *job = first_waiting(core);
    return job ? job : core->divided;
}

static int has_run(const aq_job *job) { return job->slot != NULL; }

static int has_pieces(const aq_job *job) {
    return !job->refusal && job->next_conversion < job->before + has_run(job) * job->after;
}

/* Channels take turns through a tensor, so only a tensor with one channel is divided. */
static int is_divisible(const aq_conversion *one) {
    return !one->coding || one->coding->channels == 1;
}

static int is_worth_sharing(const aq_job *job) {
    if (!has_pieces(job)) return 0;
    const aq_conversion *next = &job->conversions[job->next_conversion];
    return is_divisible(next) && next->count - job->next_element > 2 * PIECE;
}

aq_job *aq_start_conversion(aq_core *core) {
    aq_job *job = aq_choose_conversion(core);
    if (!job) return NULL;
    if (job->state == AQ_TO_CONVERT) {
        aq_remove(&core->to_convert[job->priority], job);
        int passes = 0;
        for (int priority = 0; priority < job->priority; priority++)
            passes |= core->to_convert[priority].head != NULL;
        core->overtaken = passes ? core->overtaken + 1 : 0;
        job->state = AQ_CONVERTING;
        if (is_worth_sharing(job)) core->divided = job;
    }
    job->converters++;
    core->converting++;
    return job;
}

/* Claim the next piece of the job's conversions, as a conversion of its own. */
static aq_conversion take_piece(aq_job *job) {
    aq_conversion piece = job->conversions[job->next_conversion];
    size_t first = job->next_element, left = piece.count - first;
    piece.values = (float *)piece.values + first;
    if (piece.coding) piece.codes = (char *)piece.codes + first * (size_t)piece.coding->bytes;
    piece.count = is_divisible(&piece) && left > PIECE ? PIECE : left;
    job->next_element = piece.count < left ? first + piece.count : 0;
    job->next_conversion += piece.count == left;
    return piece;
}

/* Gives 0 if an input holds NaN. */
static int convert(const aq_conversion *piece, int is_output) {
    if (is_output) aq_dequantize(piece->coding, piece->codes, piece->values, piece->count);
    else if (!piece->coding) return aq_has_no_nan(piece->values, piece->count);
    return is_output || aq_quantize(piece->coding, piece->values, piece->codes, piece->count);
}

void aq_convert(aq_core *core, aq_job *job) {
    aq_lock(&core->lock);
    int is_output = has_run(job);
    /* Of two converters, one leaves as soon as another job needs it. */
    while (has_pieces(job) && !(job->converters > 1 && first_waiting(core))) {
        int refusal = AQ_REFUSED - job->next_conversion;
        aq_conversion piece = take_piece(job);
        if (core->divided == job && !is_worth_sharing(job)) core->divided = NULL;
        aq_unlock(&core->lock);
        int ok = convert(&piece, is_output);
        aq_lock(&core->lock);
        if (!ok && (!job->refusal || refusal > job->refusal)) job->refusal = refusal;
    }
    if (core->divided == job && !has_pieces(job)) core->divided = NULL;
    core->converting--;
    if (--job->converters) return;
    if (is_output || job->refusal) aq_complete(core, job, job->refusal);
    else aq_resume(core, job);
}

/* A job's conversions, which a lane makes before it queues the job and after the device has run it.
 *
 * The job has no slot and no context meanwhile, so the device is free for others. There are
 * AQ_CONVERTERS more lanes than jobs may run, so converting never takes a lane that a job needs. */
#include "core.h"

void aq_add_conversions(void *memory_for_job, const aq_conversion *conversions, int before,
                        int after) {
    aq_job *job = memory_for_job;
    job->conversions = conversions;
    job->before = before;
    job->after = after;
}

/* The next job to convert: the highest priority, or past the starvation limit the oldest call. */
aq_job *aq_choose_conversion(aq_core *core) {
    aq_job *best = NULL;
    int starving = core->overtaken >= core->starvation_limit;
    if (core->converting >= AQ_CONVERTERS) return NULL;
    for (int priority = 0; priority < AQ_PRIORITIES; priority++) {
        aq_job *job = core->to_convert[priority].head;
        if (job && (!best || !starving || job->ticket < best->ticket)) best = job;
    }
    return best;
}

aq_job *aq_start_conversion(aq_core *core) {
    aq_job *job = aq_choose_conversion(core);
    if (!job) return NULL;
    aq_remove(&core->to_convert[job->priority], job);
    int passes = 0;
    for (int priority = 0; priority < job->priority; priority++)
        passes |= core->to_convert[priority].head != NULL;
    core->overtaken = passes ? core->overtaken + 1 : 0;
    job->state = AQ_CONVERTING;
    core->converting++;
    return job;
}

static int64_t convert_inputs(const aq_job *job) {
    for (int i = 0; i < job->before; i++) {
        const aq_conversion *one = &job->conversions[i];
        int ok = one->coding ? aq_quantize(one->coding, one->values, one->codes, one->count)
                             : aq_has_no_nan(one->values, one->count);
        if (!ok) return AQ_REFUSED - i;
    }
    return 0;
}

static void convert_outputs(const aq_job *job) {
    for (int i = 0; i < job->after; i++) {
        const aq_conversion *one = &job->conversions[job->before + i];
        aq_dequantize(one->coding, one->codes, one->values, one->count);
    }
}

void aq_convert(aq_core *core, aq_job *job) {
    int has_run = job->slot != NULL;
    int64_t status = 0;
    if (has_run) convert_outputs(job);
    else status = convert_inputs(job);
    aq_lock(&core->lock);
    core->converting--;
    if (has_run || status) aq_complete(core, job, status);
    else aq_resume(core, job);
}

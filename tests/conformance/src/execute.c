/* graphExecute and graphExecuteAsync. Both lead to an "execute", which passes three points:
 *
 *     execute:start   inside the function; a trigger still finds the signal idle
 *     execute         running on the device, where a signal or a restart stops it
 *     execute:end     computed, its signal let go, but the caller not yet told
 */
#include <pthread.h>
#include <stdlib.h>

#include "tensors.h"

typedef struct {
    Call call;
    Binding binding;
    Notify notify;
    void *parameter;
} Job;

static Status graphExecute(Handle, const Tensor *, uint32_t, Tensor *, uint32_t, Handle, Handle);
static int64_t unfinished, running; /* of the asynchronous jobs */

static Job *open_job(Call *call, Binding binding, Handle profile, Handle signal,
                     uint32_t capability) {
    Job *job = calloc(1, sizeof *job);
    track(&job->call, "execute", call->object->handle);
    job->call.object = call->object;
    job->binding = binding;
    bind_tensors(&job->call, &job->binding);
    call->tag = job->call.tag;
    claim_profile(&job->call, profile);
    claim_signal(&job->call, signal, capability);
    if (++gauges.executions > gauges.most_executions) gauges.most_executions = gauges.executions;
    call->status = job->call.status;
    if (admit(call)) pass(call, "execute:start");
    job->call.status = call->status;
    return job;
}

/* REAL_IS_SERIAL is for a library, such as the CPU's, that cannot run one graph twice at once. */
static Status compute(Handle graph, const Binding *binding, Handle profile) {
    Tensor *inputs = binding->raw, *outputs = inputs + binding->input_count;
#ifdef REAL_IS_SERIAL
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
#endif
    Status status = REAL(graphExecute)(graph, inputs, binding->input_count, outputs,
                                       binding->output_count, profile, NULL);
#ifdef REAL_IS_SERIAL
    pthread_mutex_unlock(&turn);
#endif
    return status;
}

static void run(Job *job) {
    Call *call = &job->call;
    Binding *binding = &job->binding;
    check_alive(call, call->object);
    if (!call->status && !settings.hollow) spoil_outputs(binding);
    pass(call, "execute");
    if (check_tensors(call, binding) && call->status) spoil_outputs(binding);
    if (call->status || settings.hollow) return;
    call->status = UNLOCKED(compute(call->object->real, binding, real_of(call->profile)));
}

/* After this the caller may free or reuse all that it passed. */
static Status close_job(Job *job) {
    drop_signal(&job->call);
    pass(&job->call, "execute:end");
    drop_profile(&job->call);
    unbind_tensors(&job->binding);
    gauges.executions--;
    untrack(&job->call);
    Status status = job->call.status;
    free(job);
    return status;
}

static Status graphExecute(Handle graph, const Tensor *inputs, uint32_t input_count,
                           Tensor *outputs, uint32_t output_count, Handle profile, Handle signal) {
    Call call;
    enter(&call, __func__, GRAPH, graph);
    if (call.status) return leave(&call);
    Binding binding = {.inputs = inputs, .outputs = outputs, input_count, output_count};
    Job *job = open_job(&call, binding, profile, signal, CAN_EXECUTE_WITH_SIGNAL);
    if (!call.status) {
        arm_signal(&job->call);
        run(job);
    }
    call.status = close_job(job);
    return leave(&call);
}
OFFER(graphExecute)

static bool is_next(const Call *call) {
    const Call *first = calls;
    while (!first->queued) first = first->next;
    return first == call && running < settings.width;
}

static void call_back(Job *job) {
    Notify notify = job->notify;
    void *parameter = job->parameter;
    Status status = close_job(job);
    unlock();
    if (notify) notify(parameter, status);
    lock();
    unfinished--; /* only now, so a callback does not promise a free slot */
    wake();
}

static void *serve(void *argument) {
    Job *job = argument;
    Call *call = &job->call;
    lock();
    while (!stopped(call) && !is_next(call)) await_change(call->expires);
    call->queued = false;
    gauges.queued--;
    wake();
    call->status = call->stop;
    if (!call->status) {
        running++;
        run(job);
        running--;
        wake();
    }
    call_back(job);
    unlock();
    return NULL;
}

static void enqueue(Job *job) {
    gauges.blocked++;
    while (unfinished >= settings.depth) await_change(0);
    gauges.blocked--;
    unfinished++;
    gauges.queued++;
    job->call.asynchronous = job->call.queued = true;
    arm_signal(&job->call);
    pthread_t thread; /* one for each, so that they can end in any order */
    if (pthread_create(&thread, NULL, serve, job)) abort();
    if (settings.early) UNLOCKED(pthread_join(thread, NULL));
    else pthread_detach(thread);
}

static Status graphExecuteAsync(Handle graph, const Tensor *inputs, uint32_t input_count,
                                Tensor *outputs, uint32_t output_count, Handle profile,
                                Handle signal, Notify notify, void *parameter) {
    Call call;
    enter(&call, __func__, GRAPH, graph);
    if (!claims(CAN_EXECUTE_ASYNC)) breach(&call, "async-not-offered", 0);
    if (!call.status && !settings.execute_async) call.status = UNSUPPORTED;
    if (call.status || settings.execute_async == 2) return leave(&call);
    Binding binding = {.inputs = inputs, .outputs = outputs, input_count, output_count};
    Job *job = open_job(&call, binding, profile, signal, CAN_EXECUTE_ASYNC_WITH_SIGNAL);
    job->notify = notify;
    job->parameter = parameter;
    if (call.status) close_job(job); /* and no callback */
    else enqueue(job);
    return leave(&call);
}
OFFER(graphExecuteAsync)

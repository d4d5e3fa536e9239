/* Abort and timeout signals. A call claims its signal on entry, but a trigger finds the signal
 * idle until the call has started and armed it. */
#include "conformance.h"

enum { ABORT = 1, TIMEOUT = 2 };

void claim_signal(Call *call, Handle handle, uint32_t capability) {
    Object *signal = handle ? find(call, SIGNAL, handle) : NULL;
    if (!signal || call->status) return;
    note(call, "signal", (uintptr_t)handle);
    if (signal->signal.type == TIMEOUT) note(call, "timeout", signal->signal.timeout);
    if (capability && !claims(capability)) breach(call, "signal-not-offered", UNSUPPORTED);
    else if (settings.refuse_signals) call->status = UNSUPPORTED;
    else if (signal->signal.claimant) breach(call, "signal-in-use", GRAPH_SIGNAL_IN_USE);
    if (call->status) return;
    if (signal->signal.triggers) {
        if (signal->signal.target) breach(call, "signal-reused-under-trigger", 0);
        signal->signal.target = call->id;
    }
    signal->signal.claimant = call->id;
    signal->uses++;
    call->signal = signal;
}

void arm_signal(Call *call) {
    call->stoppable = true;
    if (!call->signal) return;
    call->signal->signal.armed = call;
    if (call->signal->signal.type == TIMEOUT)
        call->expires = microseconds() + call->signal->signal.timeout;
}

void drop_signal(Call *call) {
    call->stoppable = false;
    call->expires = 0;
    if (!call->signal) return;
    call->signal->signal.claimant = 0;
    call->signal->signal.armed = NULL;
    call->signal->uses--;
    call->signal = NULL;
    wake();
}

static void stop(Call *call, uint32_t type) {
    bool on_graph = call->object->kind == GRAPH;
    Status status = type == ABORT ? (on_graph ? GRAPH_ABORTED : CONTEXT_ABORTED)
                                  : (on_graph ? GRAPH_TIMED_OUT : CONTEXT_TIMED_OUT);
    if (!call->stop) call->stop = status;
    if (call->asynchronous && settings.sweep)
        for (Call *other = calls; other; other = other->next)
            if (other->queued && !other->stop) other->stop = status;
    wake();
}

bool stopped(Call *call) {
    if (!call->stoppable || call->deaf) return false;
    if (!call->stop && call->expires && microseconds() >= call->expires) stop(call, TIMEOUT);
    return call->stop;
}

static void configure(Call *call, Object *signal, const Config **configs) {
    uint32_t type = 0;
    uint64_t timeout = 0;
    for (; configs && *configs; configs++) {
        uint32_t option = (*configs)->option;
        if (type && option != type) breach(call, "signal-of-both-types", SIGNAL_BAD_CONFIG);
        if (option == TIMEOUT) timeout = (*configs)->value;
        type = option;
    }
    if (call->status) return;
    if ((type == ABORT && !settings.abort_signals) ||
        (type == TIMEOUT && !settings.timeout_signals)) {
        call->status = UNSUPPORTED;
        return;
    }
    signal->signal.type = type;
    signal->signal.timeout = timeout;
}

static Status signalCreate(Handle backend, const Config **configs, Handle *handle) {
    Call call;
    enter(&call, __func__, BACKEND, backend);
    note_configs(&call, SIGNAL, configs);
    Object draft = {0};
    if (admit(&call) && !settings.abort_signals && !settings.timeout_signals)
        call.status = UNSUPPORTED;
    configure(&call, &draft, configs);
    Object *signal = create(&call, SIGNAL, call.object, handle);
    if (signal) signal->signal = draft.signal;
    return leave(&call);
}
OFFER(signalCreate)

static Status signalSetConfig(Handle handle, const Config **configs) {
    Call call;
    enter(&call, __func__, SIGNAL, handle);
    note_configs(&call, SIGNAL, configs);
    if (admit(&call) && call.object->signal.claimant) breach(&call, "signal-in-use", SIGNAL_IN_USE);
    configure(&call, call.object, configs);
    return leave(&call);
}
OFFER(signalSetConfig)

static void trigger(Call *call, Object *signal) {
    if (signal->signal.type != ABORT) breach(call, "trigger-of-timeout-signal", SIGNAL_WRONG_TYPE);
    else if (!signal->signal.armed) call->status = SIGNAL_IDLE;
    if (call->status) return;
    int64_t victim = signal->signal.claimant;
    stop(signal->signal.armed, ABORT);
    while (signal->signal.claimant == victim) await_change(0);
}

static Status signalTrigger(Handle handle) {
    Call call;
    enter(&call, __func__, SIGNAL, handle);
    Object *signal = call.object;
    if (!signal) return leave(&call);
    gauges.triggering++;
    if (!signal->signal.triggers++) signal->signal.target = signal->signal.claimant;
    if (admit(&call)) trigger(&call, signal); /* a hold or delay here makes the trigger late */
    signal->signal.triggers--;
    gauges.triggering--;
    return leave(&call);
}
OFFER(signalTrigger)

static Status signalFree(Handle handle) {
    Call call;
    enter(&call, __func__, SIGNAL, handle);
    admit(&call);
    release(&call, call.object);
    return leave(&call);
}
OFFER(signalFree)

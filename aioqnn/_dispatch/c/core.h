/* The dispatch core's own types. One lock guards them all, and is never held over a QNN call. */
#ifndef AQ_CORE_H
#define AQ_CORE_H

#include "platform.h"

#include "api.h"
#include "convert.h"

enum { AQ_PRIORITIES = 4, AQ_CONVERTERS = 2, AQ_DROPPED = -1, AQ_STALE = -2, AQ_REFUSED = -3 };
enum { AQ_NO_SIGNAL, AQ_ABORT, AQ_TIMEOUT };

/* A Qnn_Tensor_t, of which the core fills in only where the data is. */
typedef struct {
    char described[96];
    uint32_t memory_type;
    void *data; /* or a memory handle */
    char rest[32];
} aq_tensor;

typedef enum {
    AQ_NEW,
    AQ_TO_CONVERT, /* these two come before it is queued, and again before it is done */
    AQ_CONVERTING,
    AQ_QUEUED,
    AQ_CALLING,  /* a lane is inside execute or executeAsync */
    AQ_AWAITING, /* executeAsync has returned and its callback has not come */
    AQ_RETURNED, /* the backend has let go; a lane is to read the profile */
    AQ_DONE
} aq_state;

typedef struct aq_job {
    struct aq_job *next, *previous;
    aq_core *core;
    const aq_plan *plan;
    struct aq_slot *slot;
    aq_state state;
    int priority, profile, asynchronous, signal, cancelled, triggered, notified;
    int64_t ticket, deadline, picked;
    aq_result result;
    /* A chain is submitted as its first job, which takes on the plan of each link in turn. */
    struct aq_job *link; /* whose tensors are in use */
    struct aq_job *then; /* the link after this one */
    aq_result passed;    /* of this link, once the chain has gone on from it */
    int chain_begun;         /* among the core's chains */
    const aq_conversion *conversions;
    int before, after;
    aq_tensor tensors[];
} aq_job;

typedef struct { aq_job *head, *tail; } aq_list;

/* The jobs of one context and priority, and how many higher ones have gone ahead of the first. */
typedef struct { aq_list jobs; int overtaken; } aq_fifo;

/* One for each context. Each has its own fifos, so that choosing never walks past busy jobs. */
typedef struct aq_context_queue {
    struct aq_context_queue *next; /* among the contexts that have queued jobs */
    aq_fifo fifos[AQ_PRIORITIES];
    int queued, running, calling, holds;
} aq_context_queue;

typedef struct aq_slot {
    aq_handles handles;
    aq_job *job;
    int pinned; /* a trigger is on its way to the abort signal, so no other job may have it */
} aq_slot;

typedef struct {
    aq_core *core;
    aq_thread thread;
    aq_cond work;
    int started, idle;
} aq_worker;

struct aq_core {
    aq_functions functions;
    uint64_t socket;
    int lanes, limit, threads, starvation_limit, slot_count;
    aq_slot *slots;
    aq_worker *workers; /* `threads` lanes, then the notifier */

    aq_mutex lock;
    aq_cond quiet; /* a job has ended or a slot was unpinned, while someone holds */
    aq_context_queue *contexts;
    aq_list returned, done, to_convert[AQ_PRIORITIES];
    int converting, overtaken; /* jobs; and how many in a row have passed a lower one */
    int queued, running, pins, holds, holders, stopping;
    int chains[AQ_PRIORITIES]; /* that have begun: no job of a lower priority starts */
    uint32_t epoch;
    int woken;    /* the loop has been told about `done` */
    int brief;    /* the last call was too short to be worth a wake-up of its own */
    int put_off;  /* a wake-up was left to the notifier since its last round */
    int64_t busy, busy_until;
    int64_t crowded_until; /* no lane stays up before then */
};

/* queue.c; all with the lock held */
void aq_append(aq_list *list, aq_job *job);
void aq_remove(aq_list *list, aq_job *job);
void aq_enqueue(aq_core *core, aq_job *job);
void aq_queue_conversion(aq_core *core, aq_job *job);
void aq_resume(aq_core *core, aq_job *job);
void aq_dequeue(aq_core *core, aq_job *job);
aq_job *aq_choose(aq_core *core);
aq_job *aq_start(aq_core *core);
void aq_end_chain(aq_core *core, aq_job *job);
void aq_complete(aq_core *core, aq_job *job, int64_t status);
void aq_finish(aq_core *core, aq_job *job);
void aq_end_epoch(aq_core *core, uint32_t epoch);

/* converting.c; with the lock held, but aq_convert is entered without it and left with it */
aq_job *aq_choose_conversion(aq_core *core);
aq_job *aq_start_conversion(aq_core *core);
void aq_convert(aq_core *core, aq_job *job);

/* lanes.c */
AQ_THREAD(aq_lane, worker);
AQ_THREAD(aq_notifier, worker);
aq_worker *aq_claim_lane(aq_core *core);
int aq_claim_wake(aq_core *core);

/* log.c */
int aq_log_has_lines(void);

/* events.c */
void aq_copy_events(const aq_functions *functions, void *profile, aq_result *result);

#endif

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
    AQ_TO_CONVERT, /* these two states come before it is queued, and again before it is done */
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
    struct aq_job *link; /* the link that is running, whose tensors are in use */
    struct aq_job *then; /* the link after this one */
    aq_result passed;    /* this link's result, once the chain has moved on to the next */
    int chain_begun;         /* whether it is counted in the core's `chains` */
    const aq_conversion *conversions;
    int before, after;
    int converters, refusal; /* lanes that are converting it; AQ_REFUSED or less, once one is */
    int next_conversion;     /* with `next_element`, where its first unclaimed piece starts */
    size_t next_element;
    aq_tensor tensors[];
} aq_job;

typedef struct { aq_job *head, *tail; } aq_list;

/* The queued jobs of one context at one priority. `overtaken` counts the jobs of higher priority
 * that have started ahead of the first. */
typedef struct { aq_list jobs; int overtaken; } aq_fifo;

/* One context's jobs. Each context has its own FIFOs, so that choosing the next job never has to
 * walk past the jobs of a context that is busy. */
typedef struct aq_context_queue {
    struct aq_context_queue *next; /* among the contexts that have queued jobs */
    aq_fifo fifos[AQ_PRIORITIES];
    int queued, running, calling, holds;
} aq_context_queue;

/* The signals and profile handles that one running job uses. */
typedef struct aq_slot {
    aq_handles handles;
    aq_job *job;
    int pinned; /* a thread is about to trigger the abort signal, so no other job may have it */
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
    aq_cond quiet; /* notified for aq_hold, when a job ends or a slot is unpinned */
    aq_context_queue *contexts;
    aq_list returned, done, to_convert[AQ_PRIORITIES];
    int converting, overtaken; /* lanes that convert; how many jobs in a row overtook a lower one */
    aq_job *divided;           /* a job being converted, of which a second lane may take pieces */
    int queued, running, pins, holds, holders, stopping;
    int chains[AQ_PRIORITIES]; /* chains under way: no job of a lower priority starts meanwhile */
    uint32_t epoch;
    int woken;    /* the loop has been told about `done` */
    int brief;    /* the last call was too short to be worth a wake-up of its own */
    int put_off;  /* a wake-up was left to the notifier since its last round */
    int64_t busy, busy_until;
    int64_t crowded_until; /* the processor is contended: no lane spins before this time */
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

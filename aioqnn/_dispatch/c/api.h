/* What Python sees of the dispatch core. cffi reads this file, so it has no # lines.
 * The meaning of each call is written once, on the Core protocol in ../core.py.
 * Times are nanoseconds on the clock of time.perf_counter_ns(). */

typedef struct aq_core aq_core;

/* The QNN functions that the core calls. */
typedef void (*aq_function)(void);
typedef struct {
    aq_function execute, execute_async, signal_set_config;
    aq_function get_events, get_sub_events, get_event_data, get_extended_event_data;
} aq_functions;

/* The handles that a call has to itself while it runs, by kind of signal and level of profile. */
typedef struct { void *signals[3], *profiles[3]; } aq_handles;

/* How to call one graph. `tensors` holds its inputs and then its outputs, without data. */
typedef struct {
    void *graph, *context_queue, *tensors;
    uint32_t inputs, outputs, epoch;
} aq_plan;

/* How a job ended. `events` is the address of its profile's events, valid until aq_forget. */
typedef struct {
    int64_t number, status, started, finished;
    uint64_t events, events_size;
} aq_result;

typedef struct { int64_t queued, running, busy, epoch; } aq_counts;

typedef struct { int64_t time; uint32_t level; char text[1012]; } aq_log_line;

/* Context queues and jobs are zeroed memory of these sizes. The caller allocates it, and keeps it
 * for as long as the core uses it. */
size_t aq_context_queue_size(void);
size_t aq_job_size(uint32_t tensors);

aq_core *aq_create(const aq_functions *functions, const aq_handles *slots, int slot_count,
                   int lanes, int limit, int starvation_limit, uint64_t socket);
void aq_stop(aq_core *core); /* blocks */
void aq_destroy(aq_core *core);

void aq_prepare(void *job, const aq_plan *plan, int64_t number, int64_t ticket, int priority,
                int64_t deadline, int profile, int asynchronous, int signal, const void *addresses,
                void **memory);
void aq_link(void *job, void *then);
void aq_submit(aq_core *core, void *job);
int aq_cancel(aq_core *core, void *job);
int aq_withdraw(aq_core *core, void *job);
int aq_is_running(aq_core *core, void *job);
int aq_running(aq_core *core, aq_result *results);
int aq_pin(aq_core *core, void *job);
void aq_unpin(aq_core *core, int slot);
int aq_finished(aq_core *core, aq_result *results, int capacity);
int aq_passed(void *job, aq_result *results);
int aq_forget(aq_core *core, int count);

int aq_hold(aq_core *core, void *context, int64_t deadline); /* blocks */
void aq_release(aq_core *core, void *context);
void aq_invalidate(aq_core *core, uint32_t epoch);
aq_counts aq_count(aq_core *core);

aq_function aq_log_callback(void);
int aq_log_take(aq_log_line *fifo);

int64_t aq_clock(void);

/* Add the functions and types of module.h to the module that cffi has made. 0 if that fails. */
int aq_extend_module(const char *name);

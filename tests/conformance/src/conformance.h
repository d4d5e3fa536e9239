/* What the conformance backend's files share.
 *
 * One lock guards all state. A provider function holds it from enter() to leave(), except while
 * it waits or is inside the real library:
 *
 *     Call call;
 *     enter(&call, __func__, CONTEXT, handle);
 *     if (admit(&call)) FORWARD(contextGetBinarySize, call.object->real, size);
 *     return leave(&call);
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "qnn.h"

#define EXPORT __attribute__((visibility("default")))

/* The controller reads and writes the next two structs, and lists their fields in this order. */
typedef struct {
    int64_t execute_async; /* 0 refuses, 1 works, 2 accepts and never calls back */
    int64_t abort_signals, timeout_signals;
    int64_t refuse_signals; /* calls refuse the signals that signalCreate made */
    int64_t depth;          /* executeAsync blocks while this many are unfinished */
    int64_t width;          /* how many of those run at once; the others are queued */
    int64_t early;          /* executeAsync returns only after its callback */
    int64_t sweep;          /* a signal on executeAsync stops all that are queued as well */
    int64_t memory, sections, op_packages;
    int64_t journaling;
    int64_t hollow; /* executions compute nothing, and leave their outputs as they are */
    int64_t soc, architecture; /* of the device that it describes; 0 leaves the emulator's */
} Settings;

typedef struct {
    int64_t calls, most_calls; /* inside any provider function but signalTrigger */
    int64_t executions, most_executions;
    int64_t queued, blocked, triggering;
    int64_t restarts;
} Gauges;

extern EXPORT Settings conformance_settings;
extern EXPORT Gauges conformance_gauges;
#define settings conformance_settings
#define gauges conformance_gauges

typedef enum {
    NOTHING,
    LOG,
    BACKEND,
    DEVICE,
    CONTEXT,
    GRAPH,
    PROFILE,
    SIGNAL,
    MEMORY,
    POWER,
    KINDS
} Kind;
typedef struct Call Call;

/* Unlike the real library's, a handle is never used twice, so a stale one is always caught. */
typedef struct Object {
    Kind kind;
    Handle handle, real;
    struct Object *parent, *device;
    bool freed, dead;
    int children; /* that have yet to be freed */
    int uses;     /* calls and executions that need it now */
    int callers;  /* of a context: provider functions now running on it or on its graphs */
    struct {
        uint32_t type;
        uint64_t timeout;
        int64_t claimant, target; /* the call that was given it, and the one a trigger is for */
        Call *armed;
        int triggers;
    } signal;
    struct {
        char *base;
        size_t length, offset, size;
    } memory;
} Object;

/* A provider function that has not returned, or an execution that has not ended. */
struct Call {
    int64_t id;
    bool journaled;
    const char *name;
    Status status;
    Object *object, *profile, *signal;
    double tag;
    const char *held_at;
    Status released_with;
    bool stoppable, asynchronous, queued, deaf;
    Status stop;     /* why a stoppable call has to end */
    int64_t expires; /* when its timeout signal fires */
    const Tensor *inputs, *outputs;
    Call *next;
};

/* calls.c */
extern Call *calls;
void lock(void);
void unlock(void);
void wake(void);
void await_change(int64_t until);
int64_t microseconds(void);
void track(Call *call, const char *name, Handle handle);
void untrack(Call *call);
void enter(Call *call, const char *name, Kind kind, Handle handle);
bool admit(Call *call);
Status leave(Call *call);

/* points.c */
bool pass(Call *call, const char *point);
void inject_failure(Call *call, const char *point);

/* objects.c */
Object *find(Call *call, Kind kind, Handle handle);
Object *context_of(Object *object);
Object *create(Call *call, Kind kind, Object *parent, Handle *handle);
bool release(Call *call, Object *object);
void check_alive(Call *call, Object *object);
void restart(bool fatal);
static inline Handle real_of(const Object *object) { return object ? object->real : NULL; }

/* journal.c */
void breach(Call *call, const char *rule, Status status);
void journal_begin(Call *call, Handle handle);
void journal_end(Call *call);
void note(Call *call, const char *name, uint64_t value);
void note_bytes(Call *call, const char *name, const void *data, size_t size);
void note_text(Call *call, const char *name, const char *text);
void note_config(Call *call, uint32_t option, const void *data, size_t size);
void note_configs(Call *call, Kind kind, const Config **configs);

/* signals.c */
void claim_signal(Call *call, Handle handle, uint32_t capability);
void arm_signal(Call *call);
bool stopped(Call *call);
void drop_signal(Call *call);

/* profiles.c */
void claim_profile(Call *call, Handle handle);
void drop_profile(Call *call);

/* provider.c */
extern Provider provider;
extern const Provider *real;
bool claims(uint32_t capability);

/* Each wrapper has its slot's name and type, so it is its own declaration of the real function. */
#define REAL(name) ((__typeof__(&name))real->slots[SLOT_##name])
#define UNLOCKED(expression) \
    ({ \
        unlock(); \
        Status status_ = (expression); \
        lock(); \
        status_; \
    })
#define FORWARD(name, ...) \
    (call.status = REAL(name) ? UNLOCKED(REAL(name)(__VA_ARGS__)) : UNSUPPORTED)
#define OFFER(name) \
    __attribute__((constructor)) static void offer_##name(void) { \
        provider.slots[SLOT_##name] = name; \
    }

/* A function that only needs its handle translated: PLAIN(name, KIND, (parameters), arguments). */
#define UNWRAP(...) __VA_ARGS__
#define PLAIN(name, kind, parameters, ...) \
    static Status name(Handle handle, UNWRAP parameters) { \
        Call call; \
        enter(&call, #name, kind, handle); \
        if (admit(&call)) FORWARD(name, real_of(call.object), __VA_ARGS__); \
        return leave(&call); \
    } \
    OFFER(name)

#define SET_CONFIG(name, kind) \
    static Status name(Handle handle, const Config **configs) { \
        Call call; \
        enter(&call, #name, kind, handle); \
        note_configs(&call, kind, configs); \
        if (admit(&call)) FORWARD(name, call.object->real, configs); \
        return leave(&call); \
    } \
    OFFER(name)

/* A free that a test makes fail still frees, since its caller can do nothing more. */
#define FREE(name, kind) \
    static Status name(Handle handle) { \
        Call call; \
        enter(&call, #name, kind, handle); \
        admit(&call); \
        if (release(&call, call.object)) UNLOCKED(REAL(name)(call.object->real)); \
        return leave(&call); \
    } \
    OFFER(name)

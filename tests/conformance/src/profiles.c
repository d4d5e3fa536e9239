/* Profile handles. Their events are the real library's, unless a test has scripted others. */
#include "conformance.h"

enum { UNIT_OBJECT = 5, UINT_64 = 0x164, INCOMPATIBLE_EVENT = 12002 };

/* The controller owns these. A scripted event's id is its address. */
typedef struct {
    uint32_t type, unit;
    uint64_t value, timestamp;
    const char *identifier, *file_name;
    const void *data;
    uint64_t size;
    const uint64_t *children;
    uint32_t child_count;
} Event;

typedef struct {
    uint32_t type, unit;
    uint64_t value;
    const char *identifier;
} EventData;

typedef struct {
    uint64_t version;
    uint32_t type, unit;
    union {
        struct {
            uint64_t data_type, value;
        } scalar;
        struct {
            const void *data;
            uint64_t size;
            const char *file_name;
        } object;
    };
    uint64_t timestamp;
    const char *identifier;
} ExtendedEventData;

static const Event *script; /* its children are the top events */

EXPORT void conformance_script(const Event *root) {
    lock();
    script = root;
    unlock();
}

void claim_profile(Call *call, Handle handle) {
    Object *profile = handle ? find(call, PROFILE, handle) : NULL;
    if (!profile) return;
    note(call, "profile", (uintptr_t)handle);
    if (profile->uses++) breach(call, "profile-in-use", GRAPH_PROFILE_IN_USE);
    call->profile = profile;
}

void drop_profile(Call *call) {
    if (call->profile) call->profile->uses--;
    call->profile = NULL;
}

static Status profileCreate(Handle backend, uint32_t level, Handle *profile) {
    Call call;
    enter(&call, __func__, BACKEND, backend);
    note(&call, "level", level);
    if (admit(&call)) FORWARD(profileCreate, call.object->real, level, profile);
    create(&call, PROFILE, call.object, profile);
    return leave(&call);
}
OFFER(profileCreate)
SET_CONFIG(profileSetConfig, PROFILE)
FREE(profileFree, PROFILE)

static void list_children(const Event *event, const uint64_t **ids, uint32_t *count) {
    *ids = event->children;
    *count = event->child_count;
}

static Status profileGetEvents(Handle profile, const uint64_t **ids, uint32_t *count) {
    Call call;
    enter(&call, __func__, PROFILE, profile);
    if (call.object && call.object->uses > 1) breach(&call, "profile-in-use", GRAPH_PROFILE_IN_USE);
    if (admit(&call)) {
        if (script) list_children(script, ids, count);
        else FORWARD(profileGetEvents, call.object->real, ids, count);
    }
    return leave(&call);
}
OFFER(profileGetEvents)

static Status profileGetSubEvents(uint64_t id, const uint64_t **ids, uint32_t *count) {
    Call call;
    enter(&call, __func__, NOTHING, NULL);
    if (admit(&call)) {
        if (script) list_children((const Event *)id, ids, count);
        else FORWARD(profileGetSubEvents, id, ids, count);
    }
    return leave(&call);
}
OFFER(profileGetSubEvents)

static Status profileGetEventData(uint64_t id, EventData *data) {
    const Event *event = (const Event *)id;
    Call call;
    enter(&call, __func__, NOTHING, NULL);
    if (admit(&call)) {
        if (!script) FORWARD(profileGetEventData, id, data);
        else if (event->unit == UNIT_OBJECT) call.status = INCOMPATIBLE_EVENT;
        else *data = (EventData){event->type, event->unit, event->value, event->identifier};
    }
    return leave(&call);
}
OFFER(profileGetEventData)

static void extend(const Event *event, ExtendedEventData *data) {
    *data = (ExtendedEventData){1,
                                event->type,
                                event->unit,
                                .scalar = {UINT_64, event->value},
                                .timestamp = event->timestamp,
                                .identifier = event->identifier};
    if (event->unit == UNIT_OBJECT)
        data->object = (__typeof__(data->object)){event->data, event->size, event->file_name};
}

static Status profileGetExtendedEventData(uint64_t id, ExtendedEventData *data) {
    Call call;
    enter(&call, __func__, NOTHING, NULL);
    if (admit(&call)) {
        if (script) extend((const Event *)id, data);
        else FORWARD(profileGetExtendedEventData, id, data);
    }
    return leave(&call);
}
OFFER(profileGetExtendedEventData)

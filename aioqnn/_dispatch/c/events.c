/* Copies a profile's events into one block, before the next call on that slot replaces them.
 * decode_events in ../../_qnn/events.py reads the block. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

enum { UNIT_OBJECT = 5, UINT_64 = 0x0164, MAX_DEPTH = 32 };

/* QnnProfile_EventData_t and QnnProfile_ExtendedEventData_t */
typedef struct { uint32_t type, unit; uint64_t value; const char *identifier; } plain_event;
typedef struct {
    uint32_t version, padding, type, unit;
    union {
        struct { uint32_t data_type; uint64_t bits; } scalar;
        struct { const void *data; uint64_t size; const char *file_name; } object;
    } as;
    uint64_t timestamp;
    const char *identifier;
} extended_event;

typedef uint64_t (*get_events_fn)(void *, const uint64_t **, uint32_t *);
typedef uint64_t (*get_sub_events_fn)(uint64_t, const uint64_t **, uint32_t *);
typedef uint64_t (*get_data_fn)(uint64_t, void *);

/* Followed by the identifier, the file's name and the object's bytes. */
typedef struct {
    uint32_t depth, type, unit, data_type;
    uint64_t bits, timestamp;
    uint32_t identifier_size, file_name_size;
    uint64_t data_size;
} record;

typedef struct { char *bytes; size_t size, capacity; } block;

static int reserve(block *out, size_t more) {
    if (out->size + more <= out->capacity) return 1;
    size_t capacity = 2 * out->capacity + more + 4096;
    char *bytes = realloc(out->bytes, capacity);
    if (!bytes) return 0;
    out->bytes = bytes;
    out->capacity = capacity;
    return 1;
}

static void put(block *out, const void *bytes, size_t size) {
    if (size) memcpy(out->bytes + out->size, bytes, size);
    out->size += size;
}

static uint32_t length(const char *text) { return text ? (uint32_t)strlen(text) : 0; }

static int read_event(const aq_functions *qnn, uint64_t id, extended_event *event) {
    get_data_fn get_extended = (get_data_fn)qnn->get_extended_event_data;
    get_data_fn get_plain = (get_data_fn)qnn->get_event_data;
    plain_event plain = {0, 0, 0, NULL};
    memset(event, 0, sizeof *event);
    if (get_extended && !get_extended(id, event)) return 1;
    if (!get_plain || get_plain(id, &plain)) return 0;
    memset(event, 0, sizeof *event);
    event->type = plain.type;
    event->unit = plain.unit;
    event->identifier = plain.identifier;
    if (plain.unit != UNIT_OBJECT) {
        event->as.scalar.data_type = UINT_64;
        event->as.scalar.bits = plain.value;
    }
    return 1;
}

static int write_event(block *out, const extended_event *event, uint32_t depth) {
    record head = {depth, event->type, event->unit, 0, 0, event->timestamp, 0, 0, 0};
    head.identifier_size = length(event->identifier);
    if (event->unit == UNIT_OBJECT) {
        head.file_name_size = length(event->as.object.file_name);
        head.data_size = event->as.object.data ? event->as.object.size : 0;
    } else {
        head.data_type = event->as.scalar.data_type;
        head.bits = event->as.scalar.bits;
    }
    if (!reserve(out, sizeof head + head.identifier_size + head.file_name_size + head.data_size))
        return 0;
    put(out, &head, sizeof head);
    put(out, event->identifier, head.identifier_size);
    put(out, event->as.object.file_name, head.file_name_size);
    put(out, event->as.object.data, head.data_size);
    return 1;
}

static void walk(const aq_functions *qnn, block *out, const uint64_t *borrowed, uint32_t count,
                 uint32_t depth) {
    /* The backend may use the same array for the next list of ids. */
    uint64_t *ids = borrowed && count && depth < MAX_DEPTH ? malloc(count * sizeof *ids) : NULL;
    if (!ids) return;
    memcpy(ids, borrowed, count * sizeof *ids);
    get_sub_events_fn get_sub_events = (get_sub_events_fn)qnn->get_sub_events;
    for (uint32_t i = 0; i < count; i++) {
        extended_event event;
        const uint64_t *children = NULL;
        uint32_t child_count = 0;
        if (!read_event(qnn, ids[i], &event) || !write_event(out, &event, depth)) continue;
        if (get_sub_events && !get_sub_events(ids[i], &children, &child_count))
            walk(qnn, out, children, child_count, depth + 1);
    }
    free(ids);
}

void aq_copy_events(const aq_functions *qnn, void *profile, aq_result *result) {
    block out = {NULL, 0, 0};
    const uint64_t *ids = NULL;
    uint32_t count = 0;
    if (qnn->get_events && !((get_events_fn)qnn->get_events)(profile, &ids, &count))
        walk(qnn, &out, ids, count, 0);
    result->events = (uintptr_t)out.bytes;
    result->events_size = out.size;
}

/* Every handle ever given out: who holds it, and what a restart does to it. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "conformance.h"

static const Status invalid_handle[KINDS] = {
    [LOG] = 11004,     [BACKEND] = 4011, [DEVICE] = 14000, [CONTEXT] = 5002, [GRAPH] = 6001,
    [PROFILE] = 12000, [SIGNAL] = 9003,  [MEMORY] = 8001,  [POWER] = 13001,
};

static Object **objects; /* a handle is an index into this, plus one */
static size_t count;
static int64_t created[KINDS], freed[KINDS];
static bool lost;

Object *context_of(Object *object) {
    if (object->kind == CONTEXT) return object;
    return object->kind == GRAPH || object->kind == MEMORY ? object->parent : NULL;
}

Object *find(Call *call, Kind kind, Handle handle) {
    size_t index = (uintptr_t)handle - 1;
    Object *object = index < count ? objects[index] : NULL;
    if (!object || object->kind != kind) breach(call, "unknown-handle", invalid_handle[kind]);
    else if (object->freed || (kind == GRAPH && object->parent->freed))
        breach(call, "freed-handle", invalid_handle[kind]);
    else return object;
    return NULL;
}

/* Swap the real handle that the call made for one of ours. Does nothing if the call failed. */
Object *create(Call *call, Kind kind, Object *parent, Handle *handle) {
    if (call->status) return NULL;
    if (count % 1024 == 0) objects = realloc(objects, (count + 1024) * sizeof *objects);
    Object *object = objects[count++] = malloc(sizeof *object);
    *object = (Object){.kind = kind, .handle = (Handle)count, .real = *handle, .parent = parent};
    if (kind == GRAPH || kind == MEMORY) object->dead = parent->dead;
    if (parent && kind != GRAPH && !object->dead) parent->children++;
    if (kind == GRAPH || !object->dead) created[kind]++;
    *handle = object->handle;
    note(call, "created", count);
    return object;
}

static void retire(Object *object) {
    freed[object->kind]++;
    if (object->parent) object->parent->children--;
    if (object->device) object->device->children--;
}

static bool dies_whole(const Object *object) {
    return object->kind == MEMORY || object->kind == POWER;
}

static bool in_use(const Call *call, const Object *object) {
    for (const Call *other = calls; other; other = other->next)
        if (other != call && other->object && context_of(other->object) == object) return true;
    return object->uses > (call->object == object);
}

/* Mark an object as freed if the rules allow it. True: free the real one. */
bool release(Call *call, Object *object) {
    if (!object) return false;
    if (in_use(call, object)) breach(call, "freed-in-use", BAD_ARGUMENT);
    else if (object->children) breach(call, "freed-before-children", BAD_ARGUMENT);
    else {
        object->freed = true;
        if (!(object->dead && dies_whole(object))) retire(object);
        if (object->memory.base) munmap(object->memory.base, object->memory.length);
        return true;
    }
    return false;
}

/* A caller cannot know of a restart before it is told, so a dead handle is no breach. */
void check_alive(Call *call, Object *object) {
    if (call->status || strstr(call->name, "Free")) return;
    if (lost) call->status = RESTART_FAILED;
    else if (object && object->dead)
        call->status = dies_whole(object) ? invalid_handle[object->kind] : RESTARTED;
}

void restart(bool fatal) {
    lost |= fatal;
    gauges.restarts++;
    for (size_t i = 0; i < count; i++) {
        Object *object = objects[i];
        if (object->freed || object->dead) continue;
        object->dead = object->kind == POWER || context_of(object);
        if (dies_whole(object)) retire(object);
    }
    for (Call *call = calls; call; call = call->next)
        if (call->stoppable) call->stop = fatal ? RESTART_FAILED : RESTARTED;
    wake();
}

EXPORT void conformance_restart(int64_t fatal) {
    lock();
    restart(fatal);
    unlock();
}

EXPORT void conformance_count(int64_t *all_created, int64_t *all_freed) {
    lock();
    memcpy(all_created, created, sizeof created);
    memcpy(all_freed, freed, sizeof freed);
    unlock();
}

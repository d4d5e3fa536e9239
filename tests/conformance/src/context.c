/* Contexts, and composing graphs in them. */
#include "conformance.h"

enum { MOST_CONFIGS = 32, HTP_SPILL_FILL_GROUP = 2 };

typedef struct {
    uint32_t option;
    Handle first;
} Group;

/* A context that is being made. */
typedef struct {
    Object *device;
    const Config *configs[MOST_CONFIGS + 1];
} Draft;

static bool begin(Call *call, Draft *draft, Handle device, const Config **configs) {
    *draft = (Draft){.device = device ? find(call, DEVICE, device) : NULL};
    if (draft->device) draft->device->children++;
    note_configs(call, CONTEXT, configs);
    /* The emulator refuses a spill-fill group, so that config is only checked. */
    for (int kept = 0; configs && *configs && kept < MOST_CONFIGS; configs++) {
        const Group *group = (*configs)->option ? NULL : (*configs)->pointer;
        if (!group || group->option != HTP_SPILL_FILL_GROUP) draft->configs[kept++] = *configs;
        else if (group->first) find(call, CONTEXT, group->first);
    }
    arm_signal(call);
    return admit(call);
}

static Status end(Call *call, Draft *draft, Handle *handle) {
    Object *context = create(call, CONTEXT, call->object, handle);
    if (context) context->device = draft->device;
    else if (draft->device) draft->device->children--;
    return leave(call);
}

static Status contextCreate(Handle backend, Handle device, const Config **configs,
                            Handle *context) {
    Call call;
    Draft draft;
    enter(&call, __func__, BACKEND, backend);
    if (begin(&call, &draft, device, configs))
        FORWARD(contextCreate, call.object->real, real_of(draft.device), draft.configs, context);
    return end(&call, &draft, context);
}
OFFER(contextCreate)

static Status contextCreateFromBinary(Handle, Handle, const Config **, const void *, uint64_t,
                                      Handle *, Handle);

/* With a signal or without, a load has one name for tests to hold, fail or look up. */
static Status contextCreateFromBinaryWithSignal(Handle backend, Handle device,
                                                const Config **configs, const void *binary,
                                                uint64_t size, Handle *context, Handle profile,
                                                Handle signal) {
    Call call;
    Draft draft;
    enter(&call, "contextCreateFromBinary", BACKEND, backend);
    note(&call, "size", size);
    claim_profile(&call, profile);
    claim_signal(&call, signal, CAN_LOAD_WITH_SIGNAL);
    if (begin(&call, &draft, device, configs))
        FORWARD(contextCreateFromBinary, call.object->real, real_of(draft.device), draft.configs,
                binary, size, context, real_of(call.profile));
    return end(&call, &draft, context);
}
OFFER(contextCreateFromBinaryWithSignal)

static Status contextCreateFromBinary(Handle backend, Handle device, const Config **configs,
                                      const void *binary, uint64_t size, Handle *context,
                                      Handle profile) {
    return contextCreateFromBinaryWithSignal(backend, device, configs, binary, size, context,
                                             profile, NULL);
}
OFFER(contextCreateFromBinary)

SET_CONFIG(contextSetConfig, CONTEXT)
PLAIN(contextGetBinarySize, CONTEXT, (uint64_t *size), size)
PLAIN(contextGetBinary, CONTEXT, (void *buffer, uint64_t size, uint64_t *written), buffer, size,
      written)
PLAIN(contextGetProperty, CONTEXT, (void *properties), properties)
PLAIN(tensorCreateContextTensor, CONTEXT, (Tensor * tensor), tensor)

static Status contextFree(Handle context, Handle profile) {
    Call call;
    enter(&call, __func__, CONTEXT, context);
    claim_profile(&call, profile);
    admit(&call);
    if (release(&call, call.object))
        UNLOCKED(REAL(contextFree)(call.object->real, real_of(call.profile)));
    return leave(&call);
}
OFFER(contextFree)

typedef struct {
    uint64_t version;
    uint32_t memory_type;
    const void *data;
    uint64_t size;
} Section;

static Status contextApplyBinarySection(Handle context, Handle graph, uint32_t type,
                                        const Section *section, Handle profile, Handle signal) {
    Call call;
    enter(&call, __func__, CONTEXT, context);
    Object *target = graph ? find(&call, GRAPH, graph) : NULL;
    note(&call, "graph", (uintptr_t)graph);
    note(&call, "type", type);
    note(&call, "version", (uint32_t)section->version);
    if (section->memory_type == TENSOR_RAW) note_bytes(&call, "data", section->data, section->size);
    for (const Call *other = calls; other; other = other->next)
        if (other->outputs && other->object->parent == call.object)
            breach(&call, "section-under-execution", 0);
    claim_profile(&call, profile);
    claim_signal(&call, signal, 0);
    arm_signal(&call);
    if (admit(&call) && !settings.sections)
        FORWARD(contextApplyBinarySection, call.object->real, real_of(target), type, section,
                real_of(call.profile), NULL);
    return leave(&call);
}
OFFER(contextApplyBinarySection)

static Status graphCreate(Handle context, const char *name, const Config **configs, Handle *graph) {
    Call call;
    enter(&call, __func__, CONTEXT, context);
    note_text(&call, "name", name);
    note_configs(&call, GRAPH, configs);
    if (admit(&call)) FORWARD(graphCreate, call.object->real, name, configs, graph);
    create(&call, GRAPH, call.object, graph);
    return leave(&call);
}
OFFER(graphCreate)

static Status graphRetrieve(Handle context, const char *name, Handle *graph) {
    Call call;
    enter(&call, __func__, CONTEXT, context);
    note_text(&call, "name", name);
    if (admit(&call)) FORWARD(graphRetrieve, call.object->real, name, graph);
    create(&call, GRAPH, call.object, graph);
    return leave(&call);
}
OFFER(graphRetrieve)

SET_CONFIG(graphSetConfig, GRAPH)
PLAIN(graphAddNode, GRAPH, (OpConfig op), op)
PLAIN(graphGetProperty, GRAPH, (void *properties), properties)
PLAIN(tensorCreateGraphTensor, GRAPH, (Tensor * tensor), tensor)

static Status graphFinalize(Handle graph, Handle profile, Handle signal) {
    Call call;
    enter(&call, __func__, GRAPH, graph);
    claim_profile(&call, profile);
    claim_signal(&call, signal, CAN_FINALIZE_WITH_SIGNAL);
    arm_signal(&call);
    if (admit(&call)) FORWARD(graphFinalize, call.object->real, real_of(call.profile), NULL);
    return leave(&call);
}
OFFER(graphFinalize)

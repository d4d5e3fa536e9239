/* Registered memory: the descriptor is mapped a second time, as a device would map it. */
#include <sys/mman.h>
#include <sys/stat.h>

#include "conformance.h"

enum { ION = 1, CUSTOM = 2, DMA_BUF = 3, HTP_SHARED_BUFFER = 1 };

typedef struct {
    uint32_t type;
    uint64_t total_size;
    int32_t fd;
    uint64_t offset;
} HtpDescriptor;

typedef struct {
    uint32_t rank;
    const uint32_t *dimensions;
    const char *shape_config;
    uint32_t data_type, type;
    union {
        int32_t fd;
        const HtpDescriptor *htp;
    };
    void *data;
} Descriptor;

static void map(Call *call, const Descriptor *descriptor, Handle *handle) {
    const HtpDescriptor *htp = descriptor->type == CUSTOM ? descriptor->htp : NULL;
    int fd = htp ? htp->fd : descriptor->fd;
    size_t offset = htp ? htp->offset : 0;
    size_t size = byte_size(descriptor->data_type, descriptor->rank, descriptor->dimensions);
    note(call, "type", descriptor->type);
    note(call, "data_type", descriptor->data_type);
    note_bytes(call, "dimensions", descriptor->dimensions, descriptor->rank * sizeof(uint32_t));
    note(call, "fd", (uint32_t)fd);
    note(call, "offset", offset);
    if (htp) note(call, "total_size", htp->total_size);
    if (descriptor->type == DMA_BUF) note(call, "address", (uintptr_t)descriptor->data);

    struct stat file;
    if (htp ? htp->type != HTP_SHARED_BUFFER
            : descriptor->type != ION && descriptor->type != DMA_BUF)
        call->status = MEMORY_BAD_TYPE;
    else if (fstat(fd, &file) || offset + size > (size_t)file.st_size ||
             (htp && offset + size > htp->total_size))
        call->status = MEMORY_MAPPING;
    if (call->status) return;
    char *base = mmap(NULL, offset + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) call->status = MEMORY_MAPPING;
    Object *memory = create(call, MEMORY, call->object, handle);
    if (memory) memory->memory = (__typeof__(memory->memory)){base, offset + size, offset, size};
}

static Status memRegister(Handle context, const Descriptor *descriptors, uint32_t count,
                          Handle *handles) {
    Call call;
    enter(&call, __func__, CONTEXT, context);
    if (admit(&call) && !settings.memory) call.status = UNSUPPORTED;
    for (uint32_t i = 0; i < count && !call.status; i++) map(&call, &descriptors[i], &handles[i]);
    return leave(&call);
}
OFFER(memRegister)

static Status memDeRegister(const Handle *handles, uint32_t count) {
    Status status = 0;
    for (uint32_t i = 0; i < count; i++) {
        Call call;
        enter(&call, __func__, MEMORY, handles[i]);
        admit(&call);
        release(&call, call.object);
        if (leave(&call)) status = call.status;
    }
    return status;
}
OFFER(memDeRegister)

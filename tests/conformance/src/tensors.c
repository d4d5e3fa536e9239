/* Checks that an execution's tensors are its own, are large enough, and stay put. */
#include "tensors.h"

#include <stdlib.h>
#include <string.h>

enum { FLOAT_32 = 0x232 };

static uint32_t total(const Binding *binding) {
    return binding->input_count + binding->output_count;
}

static const Tensor *passed(const Binding *binding, uint32_t i) {
    return i < binding->input_count ? &binding->inputs[i]
                                    : &binding->outputs[i - binding->input_count];
}

/* Of the start of each input, which is what an allocator overwrites in a freed block. */
static uint64_t digest(const Binding *binding) {
    uint64_t sum = 0;
    if (settings.hollow) return sum; /* it would be most of a call's time */
    for (const Tensor *tensor = binding->raw; tensor < binding->raw + binding->input_count;
         tensor++)
        for (uint32_t i = 0; i < tensor->size && i < 256; i++)
            sum = sum * 131 + ((const uint8_t *)tensor->data)[i];
    return sum;
}

static Object *resolve(Call *call, Tensor *tensor) {
    Object *memory = find(call, MEMORY, tensor->data);
    if (!memory) return NULL;
    if (memory->parent != call->object->parent)
        breach(call, "memory-of-another-context", BAD_TENSOR);
    memory->uses++;
    tensor->memory_type = TENSOR_RAW;
    tensor->data = memory->memory.base + memory->memory.offset;
    tensor->size = memory->memory.size;
    return memory;
}

void bind_tensors(Call *call, Binding *binding) {
    for (const Call *other = calls; other; other = other->next)
        if ((binding->inputs && other->inputs == binding->inputs) ||
            other->outputs == binding->outputs)
            breach(call, "tensors-in-use", BAD_TENSOR);
    call->inputs = binding->inputs;
    call->outputs = binding->outputs;
    binding->seen = calloc(total(binding), sizeof(Tensor));
    binding->raw = calloc(total(binding), sizeof(Tensor));
    binding->memories = calloc(total(binding), sizeof(Object *));
    for (uint32_t i = 0; i < total(binding); i++) {
        Tensor *tensor = memcpy(&binding->raw[i], passed(binding, i), sizeof(Tensor));
        memcpy(&binding->seen[i], tensor, sizeof(Tensor));
        if (tensor->memory_type == TENSOR_MEMORY_HANDLE) {
            note(call, i < binding->input_count ? "input_memory" : "output_memory",
                 (uintptr_t)tensor->data);
            binding->memories[i] = resolve(call, tensor);
        }
        uint64_t needed = byte_size(tensor->data_type, tensor->rank, tensor->dimensions);
        if (!call->status && (!tensor->data || tensor->size < needed))
            breach(call, "short-buffer", BAD_TENSOR);
    }
    if (call->status) return;
    binding->digest = digest(binding);
    if (binding->input_count && binding->raw->data_type == FLOAT_32) {
        float first;
        memcpy(&first, binding->raw->data, sizeof first);
        call->tag = first;
        note_bytes(call, "tag", &first, sizeof first);
    }
}

bool check_tensors(Call *call, Binding *binding) {
    for (uint32_t i = 0; i < total(binding); i++) {
        if (!memcmp(&binding->seen[i], passed(binding, i), sizeof(Tensor))) continue;
        breach(call, "tensors-changed", BAD_TENSOR);
        return false;
    }
    if (digest(binding) != binding->digest) breach(call, "input-changed", 0);
    return true;
}

/* A device writes when it likes, also in a call that fails. All ones is a NaN. */
void spoil_outputs(Binding *binding) {
    for (uint32_t i = binding->input_count; i < total(binding); i++) {
        const Tensor *tensor = &binding->raw[i];
        bool is_input = false;
        for (uint32_t j = 0; j < binding->input_count; j++)
            is_input |= binding->raw[j].data == tensor->data;
        if (!is_input) memset(tensor->data, 0xff, tensor->size);
    }
}

void unbind_tensors(Binding *binding) {
    for (uint32_t i = 0; i < total(binding); i++)
        if (binding->memories[i]) binding->memories[i]->uses--;
    free(binding->seen);
    free(binding->raw);
    free(binding->memories);
}

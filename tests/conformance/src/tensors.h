/* The tensors of one execution. */
#pragma once
#include "conformance.h"

typedef struct {
    const Tensor *inputs, *outputs; /* the caller's */
    uint32_t input_count, output_count;
    Tensor *seen; /* inputs then outputs, as they were passed */
    Tensor *raw;  /* the same with memory handles resolved, for the real library */
    Object **memories;
    uint64_t digest;
} Binding;

void bind_tensors(Call *call, Binding *binding);
bool check_tensors(Call *call, Binding *binding);
void spoil_outputs(Binding *binding);
void unbind_tensors(Binding *binding);

/* An op package for QNN's CPU backend with one op, the activation of many audio vocoders:
 *
 *     Snake(x) = x + sin(alpha * x)^2 / alpha
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "qnn_cpu_package.h"

typedef struct { Kernel kernel; CpuTensor *x, *y; float alpha; } Snake;

static Status run(void *data) {
    const Snake *snake = data;
    const float *x = snake->x->data;
    float *y = snake->y->data;
    size_t count = 1;
    for (uint32_t axis = 0; axis < snake->x->rank; axis++) count *= snake->x->shape[axis];
    for (size_t i = 0; i < count; i++) {
        float wave = sinf(snake->alpha * x[i]);
        y[i] = x[i] + wave * wave / snake->alpha;
    }
    return OK;
}

/* run() trusts its tensors, so everything that it assumes is checked here. */
static Status validate(OpConfig node) {
    if (strcmp(node.type, "Snake") || node.input_count != 1 || node.output_count != 1) return NOT_VALID;
    const Tensor *x = node.inputs, *y = node.outputs;
    if (x->dtype != FLOAT32 || y->dtype != FLOAT32 || x->rank != y->rank) return NOT_VALID;
    if (memcmp(x->shape, y->shape, x->rank * sizeof *x->shape)) return NOT_VALID;
    /* alpha has no default: for a node without parameters, the CPU backend of QAIRT 2.47 gives
     * create() a parameter count that was never set. */
    const Param *alpha = node.params;
    if (node.param_count != 1 || strcmp(alpha->name, "alpha") || alpha->kind != SCALAR) return NOT_VALID;
    return alpha->scalar.dtype == FLOAT32 && alpha->scalar.value != 0 ? OK : NOT_VALID;
}

static Status create(void *graph, CpuNode *node, Kernel **kernel) {
    (void)graph;
    Snake *snake = malloc(sizeof *snake);
    if (!snake) return NO_MEMORY;
    float alpha = (float)node->params[0]->scalar;
    *snake = (Snake){{run, snake}, node->inputs[0], node->outputs[0], alpha};
    *kernel = &snake->kernel;
    return OK;
}

static Status destroy(Kernel *kernel) {
    free(kernel->data);
    return OK;
}

static Status get_info(const PackageInfo **info) {
    static const char *ops[] = {"Snake"};
    static const Version api[] = {{2, 32, 0}, {1, 1, 0}};
    static const PackageInfo package = {
        .name = "example", .ops = ops, .op_count = 1, .sdk_build = "", .sdk_api = api};
    *info = &package;
    return OK;
}

/* The package keeps no state and writes no log. */
static Status init(void *infrastructure) { (void)infrastructure; return OK; }
static Status log_init(void *callback, uint32_t level) { (void)callback, (void)level; return OK; }
static Status log_set_level(uint32_t level) { (void)level; return OK; }
static Status nothing(void) { return OK; }

Status SnakeInterfaceProvider(PackageInterface *interface) {
    *interface = (PackageInterface){
        {1, 4, 0}, init, nothing, get_info, validate, create, destroy, log_init, log_set_level, nothing};
    return OK;
}

/* A model library with the interface of those that Qualcomm's converter writes. Its one graph is
 * y = x + bias. TABLE_BYTES is the size of the interface table in the SDK that it imitates. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "00_core.h"

enum { INPUT = 0, OUTPUT = 1, CONSTANT = 4, FLOAT32 = 0x0232, UNDEFINED = 0x7fffffff };

typedef struct { void *slots[TABLE_BYTES / sizeof(void *)]; } Table;
typedef struct {
    void *graph;
    const char *name;
    Qnn_Tensor_t *inputs;
    uint32_t input_count;
    Qnn_Tensor_t *outputs;
    uint32_t output_count;
} GraphInfo;

static uint32_t shape[] = {1, 4};
static float bias[] = {1, 2, 3, 4};
static Qnn_Tensor_t tensors[3];
static GraphInfo info, *infos[] = {&info};

static Qnn_Tensor_t tensor(const char *name, uint32_t type) {
    Qnn_Tensor_t made = {1, {.name = name, .type = type, .dataType = FLOAT32, .rank = 2}};
    made.v2.dimensions = shape;
    made.v2.quantizeParams.encodingDefinition = UNDEFINED;
    made.v2.quantizeParams.quantizationEncoding = UNDEFINED;
    if (type == CONSTANT) made.v2.clientBuf = (Qnn_ClientBuffer_t){bias, sizeof bias};
    return made;
}

int QnnModel_composeGraphs(void *backend, Table table, void *context, void *configs,
                           uint32_t config_count, GraphInfo ***graphs, uint32_t *graph_count,
                           _Bool debug, void (*log)(void), uint32_t log_level) {
    /* A caller that got the table's size wrong leaves function pointers in the last three. */
    if (debug || log || log_level || (config_count && !configs)) abort();
    QnnInterface_ImplementationV2_32_t api = {0};
    memcpy(&api, &table, sizeof table < sizeof api ? sizeof table : sizeof api);

    void *graph;
    if (api.graphCreate(context, "shift", NULL, &graph)) return 1;
    tensors[0] = tensor("x", INPUT);
    tensors[1] = tensor("bias", CONSTANT);
    tensors[2] = tensor("y", OUTPUT);
    for (int i = 0; i < 3; i++)
        if (api.tensorCreateGraphTensor(graph, &tensors[i])) return 2;
    Qnn_OpConfig_t op = {
        1, {"add_bias", "qti.aisw", "ElementWiseAdd", 0, NULL, 2, tensors, 1, tensors + 2}};
#ifdef SNAKE /* the op of examples/custom_op in its place */
    Qnn_Param_t alpha = {0, "alpha", .scalarParam = {FLOAT32, .floatValue = 2}};
    op.v1 = (Qnn_OpConfigV1_t){"snake", "example", "Snake", 1, &alpha, 1, tensors, 1, tensors + 2};
#endif
    if (api.backendValidateOpConfig(backend, op) || api.graphAddNode(graph, op)) return 3;

    info = (GraphInfo){graph, "shift", tensors, 1, tensors + 2, 1};
    *graphs = infos;
    *graph_count = 1;
    return 0;
}

int QnnModel_freeGraphsInfo(GraphInfo ***graphs, uint32_t count) {
    (void)count;
    *graphs = NULL;
    return 0;
}

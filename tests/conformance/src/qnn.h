/* The little of QNN's 64-bit ABI that the conformance backend looks into. */
#pragma once
#include <stdint.h>

typedef uint64_t Status;
typedef void *Handle;

enum {
    UNSUPPORTED = 1000,
    BAD_ARGUMENT = 1004,
    RESTARTED = 1007,
    RESTART_FAILED = 1011,
    CONTEXT_ABORTED = 5012,
    CONTEXT_TIMED_OUT = 5013,
    BAD_TENSOR = 6004,
    GRAPH_SIGNAL_IN_USE = 6030,
    GRAPH_ABORTED = 6031,
    GRAPH_PROFILE_IN_USE = 6032,
    GRAPH_TIMED_OUT = 6033,
    MEMORY_MAPPING = 8003,
    MEMORY_BAD_TYPE = 8005,
    SIGNAL_IN_USE = 9000,
    SIGNAL_IDLE = 9001,
    SIGNAL_BAD_CONFIG = 9002,
    SIGNAL_WRONG_TYPE = 9005,
};

enum {
    CAN_LOAD_WITH_SIGNAL = 211,
    CAN_EXECUTE_ASYNC = 304,
    CAN_FINALIZE_WITH_SIGNAL = 307,
    CAN_EXECUTE_WITH_SIGNAL = 308,
    CAN_EXECUTE_ASYNC_WITH_SIGNAL = 309,
    CAPABILITY_LIMIT = 2048,
};

/* Backend, device, context, graph, profile and signal configs all have this shape. */
typedef struct {
    uint32_t option;
    union {
        uint64_t value;
        const void *pointer;
    };
} Config;

enum { TENSOR_RAW = 0, TENSOR_MEMORY_HANDLE = 1 };

typedef struct {
    uint64_t version;
    uint32_t id;
    const char *name;
    uint32_t type, format, data_type;
    uint64_t quantization[5];
    uint32_t rank;
    const uint32_t *dimensions;
    uint32_t memory_type;
    void *data; /* or a memory handle */
    uint32_t size;
    uint64_t version_2[3];
} Tensor;
_Static_assert(sizeof(Tensor) == 144, "the size of Qnn_Tensor_t");

typedef struct {
    uint64_t version;
    const char *name, *package, *type;
    uint64_t parameters_and_tensors[6];
} OpConfig;
_Static_assert(sizeof(OpConfig) == 80, "the size of Qnn_OpConfig_t");

/* The status really comes in a struct of one member, which is passed in the same way. */
typedef void (*Notify)(void *parameter, Status status);

/* The provider's table, in order, as far as the last function that is offered here. */
#define SLOTS(X) \
    X(propertyHasCapability) X(backendCreate) X(backendSetConfig) X(backendGetApiVersion) \
    X(backendGetBuildId) X(backendRegisterOpPackage) X(backendGetSupportedOperations) \
    X(backendValidateOpConfig) X(backendFree) X(contextCreate) X(contextSetConfig) \
    X(contextGetBinarySize) X(contextGetBinary) X(contextCreateFromBinary) X(contextFree) \
    X(graphCreate) X(graphCreateSubgraph) X(graphSetConfig) X(graphAddNode) X(graphFinalize) \
    X(graphRetrieve) X(graphExecute) X(graphExecuteAsync) X(tensorCreateContextTensor) \
    X(tensorCreateGraphTensor) X(logCreate) X(logSetLogLevel) X(logFree) X(profileCreate) \
    X(profileSetConfig) X(profileGetEvents) X(profileGetSubEvents) X(profileGetEventData) \
    X(profileGetExtendedEventData) X(profileFree) X(memRegister) X(memDeRegister) \
    X(deviceGetPlatformInfo) X(deviceFreePlatformInfo) X(deviceGetInfrastructure) \
    X(deviceCreate) X(deviceSetConfig) X(deviceGetInfo) X(deviceFree) X(signalCreate) \
    X(signalSetConfig) X(signalTrigger) X(signalFree) X(errorGetMessage) \
    X(errorGetVerboseMessage) X(errorFreeVerboseMessage) X(graphPrepareExecutionEnvironment) \
    X(graphReleaseExecutionEnvironment) X(graphGetProperty) X(contextValidateBinary) \
    X(contextCreateFromBinaryWithSignal) X(contextCreateFromBinaryListAsync) \
    X(tensorUpdateGraphTensors) X(tensorUpdateContextTensors) X(contextGetBinarySectionSize) \
    X(contextGetBinarySection) X(contextApplyBinarySection) X(backendGetProperty) \
    X(contextGetProperty)

#define SLOT_NUMBER(name) SLOT_##name,
enum { SLOTS(SLOT_NUMBER) SLOT_LIMIT = 128 };

typedef struct {
    uint32_t backend_id;
    const char *name;
    uint32_t versions[6];
    void *slots[SLOT_LIMIT];
} Provider;

/* A data type's low byte is its width in bits, written in decimal digits: 0x32 for 32. */
static inline uint64_t byte_size(uint32_t data_type, uint32_t rank, const uint32_t *dimensions) {
    uint64_t size = (((data_type >> 4) & 15) * 10 + (data_type & 15) + 7) / 8;
    for (uint32_t i = 0; dimensions && i < rank; i++) size *= dimensions[i];
    return size;
}

/* The little of QNN's op package interface (version 1.4, CPU backend) that snake.c needs, so that
 * it builds with no SDK. With the SDK at hand, use QnnOpPackage.h and CPU/QnnCpuOpPackage.h. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Status;
enum { OK = 0, NO_MEMORY = 1002, NOT_VALID = 3110 };
enum { FLOAT32 = 0x0232, SCALAR = 0 };

typedef struct { uint32_t major, minor, patch; } Version;

/* A node as the application wrote it, given to validate(). */
typedef struct {
    uint64_t version;
    uint32_t id;
    const char *name;
    uint32_t type, format, dtype;
    uint64_t quantization[5];
    uint32_t rank, *shape;
    uint64_t unused[6];
} Tensor;
typedef struct {
    uint32_t kind;
    const char *name;
    union { struct { uint32_t dtype; union { float value; uint64_t bits; }; } scalar; Tensor tensor; };
} Param;
typedef struct {
    uint64_t version;
    const char *name, *package, *type;
    uint32_t param_count;  Param *params;
    uint32_t input_count;  Tensor *inputs;
    uint32_t output_count; Tensor *outputs;
} OpConfig;

/* A node as the CPU backend runs it. Every scalar has become a double. */
typedef struct {
    uint32_t format, dtype, rank, *max_shape, *shape;
    void *data;
} CpuTensor;
typedef struct { uint32_t kind; const char *name; double scalar; } CpuParam;
typedef struct {
    const char *name, *package, *type;
    uint32_t param_count;  CpuParam **params;
    uint32_t input_count;  CpuTensor **inputs;
    uint32_t output_count; CpuTensor **outputs;
} CpuNode;
typedef struct { Status (*run)(void *data); void *data; } Kernel;

typedef struct {
    const char *name, **ops;
    const void *op_info;
    uint32_t op_count;
    const void *optimizations;
    uint32_t optimization_count;
    const char *sdk_build;
    const Version *sdk_api; /* two: the core's and the backend's */
    const void *package_info, *opset;
    size_t reserved[12];
} PackageInfo;

typedef struct {
    Version version;
    Status (*init)(void *infrastructure);
    Status (*terminate)(void);
    Status (*get_info)(const PackageInfo **info);
    Status (*validate)(OpConfig node);
    Status (*create)(void *graph, CpuNode *node, Kernel **kernel);
    Status (*destroy)(Kernel *kernel);
    Status (*log_init)(void *callback, uint32_t level);
    Status (*log_set_level)(uint32_t level);
    Status (*log_terminate)(void);
} PackageInterface;

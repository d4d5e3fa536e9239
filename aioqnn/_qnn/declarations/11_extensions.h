/* Op lists, shared memory and binary sections. */

typedef struct { const char *packageName, *name, *target; } QnnBackend_OperationName_t;

typedef struct { uint32_t numDim; uint32_t *dimSize; const char *shapeConfig; } Qnn_MemShape_t;
typedef struct { int32_t fd; } Qnn_MemIonInfo_t;
typedef struct { int32_t fd; void *data; } Qnn_MemDmaBufInfo_t;
typedef struct {
    Qnn_MemShape_t memShape; uint32_t dataType, memType;
    union { Qnn_MemIonInfo_t ionInfo; void *customInfo; Qnn_MemDmaBufInfo_t dmaBufInfo; };
} Qnn_MemDescriptor_t;
typedef struct { int32_t fd; uint64_t offset; } QnnHtpMem_SharedBufferConfig_t;
typedef struct {
    uint32_t type; uint64_t size; QnnHtpMem_SharedBufferConfig_t sharedBufferConfig;
} QnnMemHtp_Descriptor_t;

/* FastRPC's allocator, from the driver's library. */
void *rpcmem_alloc(int, uint32_t, int);
void rpcmem_free(void *);
int rpcmem_to_fd(void *);

typedef struct { void *data; uint64_t dataSize; } Qnn_BinaryBuffer_t;
typedef struct { uint32_t memType; Qnn_BinaryBuffer_t binaryBuf; } QnnContext_BufferV1_t;
typedef struct { uint32_t version; QnnContext_BufferV1_t v1; } QnnContext_Buffer_t;

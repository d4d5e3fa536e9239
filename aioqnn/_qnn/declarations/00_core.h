/* The parts of the QNN API that aioqnn uses, for 64-bit targets, as cffi reads them.
 * Enums are plain integers and handles plain pointers. A field that starts with an
 * underscore stands in for members that we never touch. */

typedef struct { uint32_t major, minor, patch; } Qnn_Version_t;
typedef struct { Qnn_Version_t coreApiVersion, backendApiVersion; } Qnn_ApiVersion_t;

typedef struct {
    uint32_t dataType;
    union {
        float floatValue; double doubleValue;
        uint64_t uint64Value; int64_t int64Value; uint32_t uint32Value; int32_t int32Value;
        uint16_t uint16Value; int16_t int16Value; uint8_t uint8Value; int8_t int8Value;
        uint8_t bool8Value; const char *stringValue;
    };
} Qnn_Scalar_t;

typedef struct { float scale; int32_t offset; } Qnn_ScaleOffset_t;
typedef struct { uint32_t bitwidth; float scale; int32_t offset; } Qnn_BwScaleOffset_t;
typedef struct {
    int32_t axis; uint32_t numScaleOffsets; Qnn_ScaleOffset_t *scaleOffset;
} Qnn_AxisScaleOffset_t;
typedef struct {
    uint32_t bitwidth; int32_t axis; uint32_t numElements; float *scales; int32_t *offsets;
} Qnn_BwAxisScaleOffset_t;
typedef struct {
    uint32_t encodingDefinition, quantizationEncoding;
    union {
        Qnn_ScaleOffset_t scaleOffsetEncoding;
        Qnn_AxisScaleOffset_t axisScaleOffsetEncoding;
        Qnn_BwScaleOffset_t bwScaleOffsetEncoding;
        Qnn_BwAxisScaleOffset_t bwAxisScaleOffsetEncoding;
    };
} Qnn_QuantizeParams_t;

typedef struct { void *data; uint32_t dataSize; } Qnn_ClientBuffer_t;

/* Version 1 of a tensor is version 2 without the fields from isDynamicDimensions on. */
typedef struct {
    uint32_t id; const char *name; uint32_t type, dataFormat, dataType;
    Qnn_QuantizeParams_t quantizeParams;
    uint32_t rank; uint32_t *dimensions; uint32_t memType;
    union { Qnn_ClientBuffer_t clientBuf; void *memHandle; };
    uint8_t *isDynamicDimensions; uint32_t _sparse[3]; uint8_t isProduced;
} Qnn_TensorV2_t;
typedef struct { uint32_t version; Qnn_TensorV2_t v2; } Qnn_Tensor_t;

typedef struct {
    uint32_t paramType; const char *name;
    union { Qnn_Scalar_t scalarParam; Qnn_Tensor_t tensorParam; };
} Qnn_Param_t;
typedef struct {
    const char *name, *packageName, *typeName;
    uint32_t numOfParams; Qnn_Param_t *params;
    uint32_t numOfInputs; Qnn_Tensor_t *inputTensors;
    uint32_t numOfOutputs; Qnn_Tensor_t *outputTensors;
} Qnn_OpConfigV1_t;
typedef struct { uint32_t version; Qnn_OpConfigV1_t v1; } Qnn_OpConfig_t;

/* Backend, device, graph, profile and signal configs have this layout too. */
typedef struct {
    uint32_t option;
    union { void *customConfig; uint64_t _number; };
} QnnContext_Config_t;

typedef struct {
    uint32_t type, unit; uint64_t value; const char *identifier;
} QnnProfile_EventData_t;
typedef struct { void *data; uint64_t len; } Qnn_OpaqueObject_t;
typedef struct {
    Qnn_OpaqueObject_t opaqueObject; const char *fileName;
} QnnProfile_BackendOpaqueObject_t;
typedef struct {
    uint32_t type, unit;
    union { Qnn_Scalar_t value; QnnProfile_BackendOpaqueObject_t backendOpaqueObject; };
    uint64_t timestamp; const char *identifier;
} QnnProfile_ExtendedEventDataV1_t;
typedef struct {
    uint32_t version; QnnProfile_ExtendedEventDataV1_t v1;
} QnnProfile_ExtendedEventData_t;

/* The callback's argument is a struct that holds one status, which travels as the status does. */
typedef void (*Qnn_NotifyFn_t)(void *, uint64_t);
/* On every supported target a va_list parameter is one pointer. */
typedef void (*QnnLog_Callback_t)(const char *, uint32_t, uint64_t, void *);

typedef struct {
    uint64_t (*propertyHasCapability)(uint32_t);
    uint64_t (*backendCreate)(void *, void *, void **);
    uint64_t (*backendSetConfig)(void *, void *);
    uint64_t (*backendGetApiVersion)(Qnn_ApiVersion_t *);
    uint64_t (*backendGetBuildId)(const char **);
    uint64_t (*backendRegisterOpPackage)(void *, const char *, const char *, const char *);
    uint64_t (*backendGetSupportedOperations)(void *, uint32_t *, void *);
    uint64_t (*backendValidateOpConfig)(void *, Qnn_OpConfig_t);
    uint64_t (*backendFree)(void *);
    uint64_t (*contextCreate)(void *, void *, void *, void **);
    uint64_t (*contextSetConfig)(void *, void *);
    uint64_t (*contextGetBinarySize)(void *, uint64_t *);
    uint64_t (*contextGetBinary)(void *, void *, uint64_t, uint64_t *);
    uint64_t (*contextCreateFromBinary)(void *, void *, void *, void *, uint64_t, void **, void *);
    uint64_t (*contextFree)(void *, void *);
    uint64_t (*graphCreate)(void *, const char *, void *, void **);
    void *graphCreateSubgraph;
    uint64_t (*graphSetConfig)(void *, void *);
    uint64_t (*graphAddNode)(void *, Qnn_OpConfig_t);
    uint64_t (*graphFinalize)(void *, void *, void *);
    uint64_t (*graphRetrieve)(void *, const char *, void **);
    uint64_t (*graphExecute)(void *, void *, uint32_t, void *, uint32_t, void *, void *);
    uint64_t (*graphExecuteAsync)(
        void *, void *, uint32_t, void *, uint32_t, void *, void *, Qnn_NotifyFn_t, void *);
    uint64_t (*tensorCreateContextTensor)(void *, Qnn_Tensor_t *);
    uint64_t (*tensorCreateGraphTensor)(void *, Qnn_Tensor_t *);
    uint64_t (*logCreate)(void *, uint32_t, void **);
    uint64_t (*logSetLogLevel)(void *, uint32_t);
    uint64_t (*logFree)(void *);
    uint64_t (*profileCreate)(void *, uint32_t, void **);
    uint64_t (*profileSetConfig)(void *, void *);
    uint64_t (*profileGetEvents)(void *, uint64_t **, uint32_t *);
    uint64_t (*profileGetSubEvents)(uint64_t, uint64_t **, uint32_t *);
    uint64_t (*profileGetEventData)(uint64_t, QnnProfile_EventData_t *);
    uint64_t (*profileGetExtendedEventData)(uint64_t, QnnProfile_ExtendedEventData_t *);
    uint64_t (*profileFree)(void *);
    uint64_t (*memRegister)(void *, void *, uint32_t, void **);
    uint64_t (*memDeRegister)(void **, uint32_t);
    uint64_t (*deviceGetPlatformInfo)(void *, void *);
    uint64_t (*deviceFreePlatformInfo)(void *, void *);
    uint64_t (*deviceGetInfrastructure)(void *);
    uint64_t (*deviceCreate)(void *, void *, void **);
    uint64_t (*deviceSetConfig)(void *, void *);
    uint64_t (*deviceGetInfo)(void *, void *);
    uint64_t (*deviceFree)(void *);
    uint64_t (*signalCreate)(void *, void *, void **);
    uint64_t (*signalSetConfig)(void *, void *);
    uint64_t (*signalTrigger)(void *);
    uint64_t (*signalFree)(void *);
    void *errorGetMessage, *errorGetVerboseMessage, *errorFreeVerboseMessage;
    void *graphPrepareExecutionEnvironment, *graphReleaseExecutionEnvironment;
    void *graphGetProperty, *contextValidateBinary;
    uint64_t (*contextCreateFromBinaryWithSignal)(
        void *, void *, void *, void *, uint64_t, void **, void *, void *);
    void *contextCreateFromBinaryListAsync, *tensorUpdateGraphTensors, *tensorUpdateContextTensors;
    uint64_t (*contextGetBinarySectionSize)(void *, void *, uint32_t, uint64_t *);
    uint64_t (*contextGetBinarySection)(
        void *, void *, uint32_t, void *, uint64_t *, void *, void *);
    uint64_t (*contextApplyBinarySection)(void *, void *, uint32_t, void *, void *, void *);
    void *_later[9];
} QnnInterface_ImplementationV2_32_t;

typedef struct {
    uint32_t backendId; const char *providerName; Qnn_ApiVersion_t apiVersion;
    QnnInterface_ImplementationV2_32_t v2_32;
} QnnInterface_t;

uint64_t QnnInterface_getProviders(QnnInterface_t ***, uint32_t *);

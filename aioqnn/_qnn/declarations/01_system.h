/* The System library: what a context binary says about itself. */

/* Each version of a graph's description begins with the one before. */
typedef struct {
    const char *graphName;
    uint32_t numGraphInputs; Qnn_Tensor_t *graphInputs;
    uint32_t numGraphOutputs; Qnn_Tensor_t *graphOutputs;
} QnnSystemContext_GraphInfoV1_t;
typedef struct {
    QnnSystemContext_GraphInfoV1_t _v1; uint32_t numUpdateableTensors; void *updateableTensors;
} QnnSystemContext_GraphInfoV2_t;
typedef struct {
    QnnSystemContext_GraphInfoV2_t _v2; uint32_t graphBlobInfoSize; void *graphBlobInfo;
    uint32_t startOpIndex, endOpIndex;
} QnnSystemContext_GraphInfoV3_t;
typedef struct {
    uint32_t version;
    union {
        QnnSystemContext_GraphInfoV1_t graphInfoV1; QnnSystemContext_GraphInfoV2_t graphInfoV2;
        QnnSystemContext_GraphInfoV3_t graphInfoV3;
    };
} QnnSystemContext_GraphInfo_t;

/* Version 2 of a binary's description begins with version 1. Version 3 does not. */
typedef struct {
    uint32_t backendId; const char *buildId; Qnn_Version_t coreApiVersion, backendApiVersion;
    const char *socVersion; Qnn_Version_t hwInfoBlobVersion, contextBlobVersion;
    uint32_t hwInfoBlobSize; void *hwInfoBlob; uint64_t contextBlobSize;
    uint32_t numContextTensors; Qnn_Tensor_t *contextTensors;
    uint32_t numGraphs; QnnSystemContext_GraphInfo_t *graphs;
} QnnSystemContext_BinaryInfoV1_t;
typedef struct {
    uint32_t backendId; const char *buildId; Qnn_Version_t coreApiVersion, backendApiVersion;
    const char *socVersion; Qnn_Version_t contextBlobVersion; uint64_t contextBlobSize;
    uint32_t numContextTensors; Qnn_Tensor_t *contextTensors;
    uint32_t numGraphs; QnnSystemContext_GraphInfo_t *graphs;
    void *platformInfo; uint32_t contextMetadataSize; void *contextMetadata; uint32_t socModel;
} QnnSystemContext_BinaryInfoV3_t;
typedef struct {
    uint32_t version;
    union {
        QnnSystemContext_BinaryInfoV1_t contextBinaryInfoV1;
        QnnSystemContext_BinaryInfoV3_t contextBinaryInfoV3;
    };
} QnnSystemContext_BinaryInfo_t;

/* In a graph's blob, version 2 comes after version 1. */
typedef struct { uint32_t version; uint64_t _v1[4]; } QnnHtpSystemContext_GraphBlobInfo_t;
typedef struct {
    uint32_t version; uint64_t _sizes[7], sharedWeightsSize;
} QnnHtpSystemContext_GraphBlobInfoV2_t;

typedef struct { uint32_t dspArch; } QnnHtpSystemContext_ContextBlobInfoV1_t;
typedef struct {
    uint32_t version; QnnHtpSystemContext_ContextBlobInfoV1_t contextBinaryContextBlobInfoV1;
} QnnHtpSystemContext_ContextBlobInfo_t;

typedef struct {
    uint64_t (*systemContextCreate)(void **);
    uint64_t (*systemContextGetBinaryInfo)(
        void *, void *, uint64_t, QnnSystemContext_BinaryInfo_t **, uint64_t *);
    uint64_t (*systemContextGetMetaData)(
        void *, void *, uint64_t, QnnSystemContext_BinaryInfo_t **);
    uint64_t (*systemContextFree)(void *);
    void *systemTensorGetMemoryFootprint;
    uint64_t (*systemLogCreate)(void *, uint32_t, void **);
    void *systemLogSetLogLevel;
    uint64_t (*systemLogFree)(void *);
    uint64_t (*systemDlcCreateFromFile)(void *, const char *, void **);
    uint64_t (*systemDlcCreateFromBinary)(void *, void *, uint64_t, void **);
    void *systemDlcComposeGraphs; /* its signature depends on the SDK's version */
    void *systemDlcGetOpMappings;
    uint64_t (*systemDlcFree)(void *);
    void *_later[3];
} QnnSystemInterface_ImplementationV1_7_t;

typedef struct {
    uint32_t backendId; const char *providerName; Qnn_Version_t systemApiVersion;
    QnnSystemInterface_ImplementationV1_7_t v1_7;
} QnnSystemInterface_t;

uint64_t QnnSystemInterface_getProviders(QnnSystemInterface_t ***, uint32_t *);

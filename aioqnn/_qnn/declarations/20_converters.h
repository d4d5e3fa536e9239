/* What Qualcomm's converters write: DLC files and model libraries. */

/* Stands in for an interface table that is passed by value, and is longer than any SDK's. */
typedef struct { void *_words[256]; } _LongTable;

typedef uint64_t (*_ComposeDlcFn)(
    void *dlc, void *configs, uint32_t count, void *backend, void *context, _LongTable interface,
    uint32_t infoVersion, void *graphs, void *graphCount);

int QnnModel_composeGraphs(
    void *backend, _LongTable interface, void *context, void *configs, uint32_t count,
    void **graphs, uint32_t *graphCount, _Bool debug, void *logCallback, uint32_t logLevel);

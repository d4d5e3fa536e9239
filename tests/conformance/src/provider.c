/* The provider, its claims, and the log and backend functions. */
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "conformance.h"

Provider provider;
const Provider *real;
static int8_t claimed[CAPABILITY_LIMIT]; /* 1 yes, -1 no, 0 whatever the real library says */

static void open_real(void) {
    void *library = dlopen(REAL_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    Status (*get)(const Provider ***, uint32_t *) =
        library ? dlsym(library, "QnnInterface_getProviders") : NULL;
    const Provider **providers;
    uint32_t count;
    if (!get || get(&providers, &count) || !count) return;
    real = providers[0];
    memcpy(&provider, real, offsetof(Provider, slots));
    /* These take no handle and keep no state. What is neither wrapped nor listed stays NULL. */
    static const int direct[] = {SLOT_backendGetApiVersion, SLOT_backendGetBuildId,
                                 SLOT_errorGetMessage, SLOT_errorGetVerboseMessage,
                                 SLOT_errorFreeVerboseMessage};
    for (size_t i = 0; i < sizeof direct / sizeof *direct; i++)
        provider.slots[direct[i]] = real->slots[direct[i]];
}

EXPORT Status QnnInterface_getProviders(const Provider ***providers, uint32_t *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static const Provider *list[] = {&provider};
    pthread_once(&once, open_real);
    *providers = list;
    *count = 1;
    return real ? 0 : UNSUPPORTED;
}

static Status propertyHasCapability(uint32_t key) {
    Call call;
    enter(&call, __func__, NOTHING, NULL);
    note(&call, "key", key);
    if (admit(&call)) {
        if (key < CAPABILITY_LIMIT && claimed[key])
            call.status = claimed[key] > 0 ? 0 : UNSUPPORTED;
        else FORWARD(propertyHasCapability, key);
    }
    return leave(&call);
}
OFFER(propertyHasCapability)

bool claims(uint32_t key) {
    return claimed[key] ? claimed[key] > 0 : !REAL(propertyHasCapability)(key);
}

EXPORT void conformance_claim(int64_t key, int64_t answer) {
    lock();
    claimed[key] = answer;
    unlock();
}

/* Settings and gauges are read and written under the lock, as words. */
EXPORT void conformance_store(int64_t *word, int64_t value) {
    lock();
    *word = value;
    wake();
    unlock();
}

EXPORT int64_t conformance_load(const int64_t *word) {
    lock();
    int64_t value = *word;
    unlock();
    return value;
}

static Status logCreate(void *callback, uint32_t level, Handle *log) {
    Call call;
    enter(&call, __func__, NOTHING, NULL);
    note(&call, "level", level);
    if (admit(&call)) FORWARD(logCreate, callback, level, log);
    create(&call, LOG, NULL, log);
    return leave(&call);
}
OFFER(logCreate)
PLAIN(logSetLogLevel, LOG, (uint32_t level), level)
FREE(logFree, LOG)

static Status backendCreate(Handle log, const Config **configs, Handle *backend) {
    Call call;
    enter(&call, __func__, LOG, log);
    note_configs(&call, BACKEND, configs);
    if (admit(&call)) FORWARD(backendCreate, real_of(call.object), configs, backend);
    create(&call, BACKEND, call.object, backend);
    return leave(&call);
}
OFFER(backendCreate)
SET_CONFIG(backendSetConfig, BACKEND)
PLAIN(backendGetSupportedOperations, BACKEND, (uint32_t *count, void *operations), count,
      operations)
PLAIN(backendValidateOpConfig, BACKEND, (OpConfig op), op)
PLAIN(backendGetProperty, BACKEND, (void *properties), properties)
FREE(backendFree, BACKEND)

static Status backendRegisterOpPackage(Handle backend, const char *path, const char *entry,
                                       const char *target) {
    Call call;
    enter(&call, __func__, BACKEND, backend);
    note_text(&call, "path", path);
    note_text(&call, "provider", entry);
    note_text(&call, "target", target);
    if (admit(&call) && !settings.op_packages)
        FORWARD(backendRegisterOpPackage, call.object->real, path, entry, target);
    return leave(&call);
}
OFFER(backendRegisterOpPackage)

/* Devices and their power configs. */
#include <string.h>

#include "conformance.h"

static Status deviceCreate(Handle log, const Config **configs, Handle *device) {
    Call call;
    enter(&call, __func__, LOG, log);
    note_configs(&call, DEVICE, configs);
    if (admit(&call)) FORWARD(deviceCreate, real_of(call.object), configs, device);
    create(&call, DEVICE, call.object, device);
    return leave(&call);
}
OFFER(deviceCreate)
SET_CONFIG(deviceSetConfig, DEVICE)

/* The description of one device with one core, each struct behind its version. */
static struct {
    uint32_t type;
    struct { size_t vtcm; uint32_t soc; uint8_t signed_pd, dlbc; uint32_t architecture; } on_chip;
} chip = {0, {8}};
static struct { uint32_t version; struct { uint32_t id, type; void *extension; } v1; } core = {1};
static struct {
    uint32_t version;
    struct { uint32_t id, type, core_count; void *cores, *extension; } v1;
} hardware = {1, {0, 0, 1, &core, &chip}};
static struct {
    uint32_t version;
    struct { uint32_t count; void *devices; } v1;
} platform = {1, {1, &hardware}};

static Status deviceGetPlatformInfo(Handle log, void **info) {
    Call call;
    enter(&call, __func__, LOG, log);
    if (!admit(&call)) return leave(&call);
    if (settings.architecture) {
        chip.on_chip.soc = settings.soc;
        chip.on_chip.architecture = settings.architecture;
        *info = &platform;
    } else FORWARD(deviceGetPlatformInfo, real_of(call.object), info);
    return leave(&call);
}
OFFER(deviceGetPlatformInfo)

static Status deviceFreePlatformInfo(Handle log, void *info) {
    Call call;
    enter(&call, __func__, LOG, log);
    if (admit(&call) && info != &platform)
        FORWARD(deviceFreePlatformInfo, real_of(call.object), info);
    return leave(&call);
}
OFFER(deviceFreePlatformInfo)
PLAIN(deviceGetInfo, DEVICE, (void *info), info)
FREE(deviceFree, DEVICE)

enum { POWER_CONFIG_SIZE = 68, MEMORY_CONFIG_SIZE = 8, DCVS_V3 = 1 };

/* HTP's infrastructure. Its configs begin with their option. */
typedef struct {
    uint32_t type;
    Status (*create)(uint32_t device, uint32_t core, uint32_t *id);
    Status (*destroy)(uint32_t id);
    Status (*set_power)(uint32_t id, const uint32_t **configs);
    Status (*set_memory)(uint32_t device, uint32_t core, const uint32_t **configs);
} Infrastructure;

static Infrastructure htp;

static Status createPowerConfigId(uint32_t device, uint32_t core, uint32_t *id) {
    Call call;
    enter(&call, __func__, NOTHING, NULL);
    note(&call, "device", device);
    note(&call, "core", core);
    if (admit(&call)) call.status = htp.create(device, core, id);
    Handle handle = (Handle)(uintptr_t)*id;
    if (create(&call, POWER, NULL, &handle)) *id = (uintptr_t)handle;
    return leave(&call);
}

static Status destroyPowerConfigId(uint32_t id) {
    Call call;
    enter(&call, __func__, POWER, (Handle)(uintptr_t)id);
    admit(&call);
    if (release(&call, call.object)) htp.destroy((uintptr_t)call.object->real);
    return leave(&call);
}

/* A DCVS config repeats its id, which the real library checks. */
static Status forward_power(Call *call, uint32_t id, const uint32_t **configs) {
    uint32_t real_id = (uintptr_t)call->object->real, copy[POWER_CONFIG_SIZE / 4];
    Status status = 0;
    for (; *configs && !status; configs++) {
        memcpy(copy, *configs, sizeof copy);
        if (copy[0] == DCVS_V3 && copy[1] == id) copy[1] = real_id;
        status = htp.set_power(real_id, (const uint32_t *[]){copy, NULL});
    }
    return status;
}

static Status setPowerConfig(uint32_t id, const uint32_t **configs) {
    Call call;
    enter(&call, __func__, POWER, (Handle)(uintptr_t)id);
    for (const uint32_t **each = configs; *each; each++)
        note_config(&call, **each, *each, POWER_CONFIG_SIZE);
    if (admit(&call)) call.status = forward_power(&call, id, configs);
    return leave(&call);
}

static Status setMemoryConfig(uint32_t device, uint32_t core, const uint32_t **configs) {
    Call call;
    enter(&call, __func__, NOTHING, NULL);
    for (const uint32_t **each = configs; *each; each++)
        note_config(&call, **each, *each, MEMORY_CONFIG_SIZE);
    if (admit(&call)) call.status = htp.set_memory(device, core, configs);
    return leave(&call);
}

static Status deviceGetInfrastructure(const Infrastructure **infrastructure) {
    static const Infrastructure ours = {0, createPowerConfigId, destroyPowerConfigId,
                                        setPowerConfig, setMemoryConfig};
    Call call;
    enter(&call, __func__, NOTHING, NULL);
    if (admit(&call)) FORWARD(deviceGetInfrastructure, infrastructure);
    if (!call.status) {
        htp = **infrastructure;
        *infrastructure = &ours;
    }
    return leave(&call);
}
OFFER(deviceGetInfrastructure)

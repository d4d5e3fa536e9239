/* Platform information, and the HTP's power control. */

typedef struct { uint32_t coreId, coreType; void *coreInfoExtension; } QnnDevice_CoreInfoV1_t;
typedef struct { uint32_t version; QnnDevice_CoreInfoV1_t v1; } QnnDevice_CoreInfo_t;
typedef struct {
    uint32_t deviceId, deviceType, numCores; QnnDevice_CoreInfo_t *cores; void *deviceInfoExtension;
} QnnDevice_HardwareDeviceInfoV1_t;
typedef struct {
    uint32_t version; QnnDevice_HardwareDeviceInfoV1_t v1;
} QnnDevice_HardwareDeviceInfo_t;
typedef struct {
    uint32_t numHwDevices; QnnDevice_HardwareDeviceInfo_t *hwDevices;
} QnnDevice_PlatformInfoV1_t;
typedef struct { uint32_t version; QnnDevice_PlatformInfoV1_t v1; } QnnDevice_PlatformInfo_t;

typedef struct {
    size_t vtcmSize; uint32_t socModel; uint8_t signedPdSupport, dlbcSupport; uint32_t arch;
} QnnHtpDevice_OnChipDeviceInfoExtension_t;
typedef struct {
    uint32_t devType; QnnHtpDevice_OnChipDeviceInfoExtension_t onChipDevice;
} QnnHtpDevice_DeviceInfoExtension_t;

typedef struct {
    uint32_t contextId, setDcvsEnable, dcvsEnable, powerMode;
    uint32_t setSleepLatency, sleepLatency, setSleepDisable, sleepDisable;
    uint32_t setBusParams, busVoltageCornerMin, busVoltageCornerTarget, busVoltageCornerMax;
    uint32_t setCoreParams, coreVoltageCornerMin, coreVoltageCornerTarget, coreVoltageCornerMax;
} QnnHtpPerfInfrastructure_DcvsV3_t;
typedef struct {
    uint32_t option;
    union { QnnHtpPerfInfrastructure_DcvsV3_t dcvsV3Config; uint32_t rpcPollingTimeConfig; };
} QnnHtpPerfInfrastructure_PowerConfig_t;
typedef struct {
    uint64_t (*createPowerConfigId)(uint32_t, uint32_t, uint32_t *);
    uint64_t (*destroyPowerConfigId)(uint32_t);
    uint64_t (*setPowerConfig)(uint32_t, void *);
    void *setMemoryConfig;
} QnnHtpDevice_PerfInfrastructure_t;
typedef struct {
    uint32_t infraType; QnnHtpDevice_PerfInfrastructure_t perfInfra;
} QnnHtpDevice_Infrastructure_t;

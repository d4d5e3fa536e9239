"""The devices and cores that a backend sees. Every function here may block."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ..errors import InputError, QnnError
from .abi import CData, address, ffi
from .config import Config
from .library import Library
from .socs import reported

_PLATFORM_INFO = 1
_ON_CHIP = 0
_EMULATORS_SOC = 30  # the SoC that the emulator reports, whichever chip it emulates


class DeviceInfo(NamedTuple):
    """One device that a backend sees, such as an NPU: its id, its cores and its chip.

    ``device_id`` and ``core_ids`` are the ids that `HtpOptions` takes to choose a device and a
    core. The other fields describe an NPU's chip: which one it is, the generation of its NPU, its
    on-chip memory (``vtcm_mb``), and whether it can run signed code. Each of those is ``None`` if
    the backend does not report it.
    """

    device_id: int
    core_ids: tuple[int, ...]
    soc: int | None = None  #: QNN's number for the chip, as ``soc=`` takes it
    architecture: int | None = None  #: the Hexagon version: 73 for v73
    vtcm_mb: int | None = None
    signed_process: bool | None = None  #: whether it has signed process domains


@contextmanager
def _devices(library: Library, log: CData | None) -> Iterator[list[CData]]:
    found = ffi.new("QnnDevice_PlatformInfo_t **")
    library.call("deviceGetPlatformInfo", log or ffi.NULL, found, doing="list its devices")
    if not found[0]:
        yield []
        return
    try:
        yield [found[0].v1.hwDevices[index] for index in range(found[0].v1.numHwDevices)]
    finally:
        library.status("deviceFreePlatformInfo", log or ffi.NULL, found[0])


def _core_ids(device: CData) -> tuple[int, ...]:
    return tuple(device.v1.cores[index].v1.coreId for index in range(device.v1.numCores))


def _describe(library: Library, device: CData) -> DeviceInfo:
    extension = ffi.cast("QnnHtpDevice_DeviceInfoExtension_t *", device.v1.deviceInfoExtension)
    if library.name != "htp" or not extension or extension.devType != _ON_CHIP:
        return DeviceInfo(device.v1.deviceId, _core_ids(device))
    chip = extension.onChipDevice
    return DeviceInfo(
        device.v1.deviceId,
        _core_ids(device),
        soc=reported(chip.socModel),
        architecture=chip.arch or None,
        vtcm_mb=chip.vtcmSize or None,
        signed_process=bool(chip.signedPdSupport),
    )


def list_hardware(library: Library, log: CData | None) -> tuple[DeviceInfo, ...]:
    with _devices(library, log) as devices:
        return tuple(_describe(library, device) for device in devices)


def own_chip(library: Library, log: CData | None) -> DeviceInfo | None:
    """Describe this machine's NPU, as its backend reports it. `log` is QNN's log handle, if any.

    If it lists several devices, this is the first. Returns None on the emulator, for any other
    backend, or if the backend does not say.
    """
    if library.name == "htp":
        with suppress(QnnError, IndexError):  # QNN works without this information too
            chip = list_hardware(library, log)[0]
            if not library.emulated or (chip.architecture and chip.soc != _EMULATORS_SOC):
                return chip
    return None


@contextmanager
def placement(
    library: Library, log: CData | None, device_id: int | None, core_id: int | None
) -> Iterator[list[Config]]:
    """Give the configs that make QNN open the device `device_id`, and only its core `core_id`.

    They are valid inside the block. A `device_id` of None means device 0, and a `core_id` of None
    means all its cores. If both are None, the list is empty and QNN chooses. An id that the backend
    lacks raises `InputError`. `log` is QNN's log handle, if any.
    """
    if device_id is None and core_id is None:
        yield []
        return
    with _devices(library, log) as devices:
        known = {device.v1.deviceId: device for device in devices}
        device = known.get(device_id or 0)
        if device is None or core_id not in (None, *_core_ids(device)):
            wanted = f"device {device_id or 0}" + ("" if core_id is None else f", core {core_id}")
            offered = [f"device {n} with cores {list(_core_ids(one))}" for n, one in known.items()]
            raise InputError(
                f"{library.who} has no {wanted}. It has {'; '.join(offered) or 'no devices'}. "
                "Choose device_id and core_id among these."
            )
        # QNN takes the choice as its own description of the platform, cut down.
        chosen = ffi.new("QnnDevice_HardwareDeviceInfo_t *", device)
        if core_id is not None:
            chosen.v1.cores += _core_ids(device).index(core_id)
            chosen.v1.numCores = 1
        platform = ffi.new("QnnDevice_PlatformInfo_t *", [1, [1, chosen]])
        yield [Config(_PLATFORM_INFO, address(platform))]

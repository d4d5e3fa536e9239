"""Sets the NPU's performance mode, by voting for its clock speeds. Every call here may block."""

from contextlib import suppress
from typing import Literal, NamedTuple

from ..errors import QnnError, UnsupportedError
from .abi import CData, ffi
from .library import Library, Table
from .status import error_for

PerformanceMode = Literal[
    "burst",
    "sustained_high_performance",
    "high_performance",
    "balanced",
    "low_balanced",
    "default",
    "high_power_saver",
    "power_saver",
    "low_power_saver",
    "extreme_power_saver",
]

_DCVS_V3, _RPC_POLLING_TIME = 1, 3
_POWER_SAVER_MODE, _PERFORMANCE_MODE = 0x04, 0x10
_DISABLE, _SVS2, _SVS, _SVS_PLUS = 0x10, 0x30, 0x40, 0x50
_NOM, _NOM_PLUS, _TURBO, _MAX = 0x60, 0x70, 0x80, 0xA0


class _Vote(NamedTuple):
    """The clock and sleep settings that a performance mode asks the NPU for.

    `corner` is QNN's number for a voltage level, which sets the clocks of both the bus and the
    core. `scaling` says whether the clocks may follow the load (DCVS), and `policy` whether that
    favours speed or power. `sleep_latency` is how long the NPU may take to wake, and `polling` is
    how long the CPU spins for a result before it sleeps. Both are in microseconds.
    """

    corner: int
    sleep_latency: int = 1000
    scaling: bool = True
    policy: int = _PERFORMANCE_MODE
    polling: int = 0


#: Fastest first, with the values that ONNX Runtime gives these names. "default" casts no vote.
MODES: dict[str, _Vote | None] = {
    "burst": _Vote(_MAX, 40, scaling=False, polling=9999),
    "sustained_high_performance": _Vote(_MAX, 40, scaling=False),
    "high_performance": _Vote(_TURBO, 100, scaling=False),
    "balanced": _Vote(_NOM_PLUS),
    "low_balanced": _Vote(_NOM),
    "default": None,
    "high_power_saver": _Vote(_SVS_PLUS),
    "power_saver": _Vote(_SVS),
    "low_power_saver": _Vote(_SVS2),
    "extreme_power_saver": _Vote(_DISABLE, policy=_POWER_SAVER_MODE),
}


class PowerClient:
    """Asks one core of the NPU for a performance mode, through QNN's power control.

    The core is `core_id` of the device `device_id`, on the backend `library`. Such a request is
    called a vote, and a client has one at a time. The core runs at the highest vote of any process.
    """

    def __init__(self, library: Library, device_id: int, core_id: int) -> None:
        self._library = library
        self._place = device_id, core_id
        self._id: int | None = None
        self._polling = 0

    def check_offered(self) -> None:
        """Raise `UnsupportedError` unless the backend has performance modes. It never blocks."""
        if self._library.name != "htp":
            raise UnsupportedError(
                f"{self._library.who} has no performance modes. They are for the HTP backend."
            )

    def vote(self, mode: str) -> None:
        """Ask the NPU for a performance mode such as "burst", in place of the one asked for before.

        "default" only withdraws the earlier request. After a failure, the earlier request stands.
        """
        vote = MODES[mode]
        if vote is None:
            self.withdraw()
            return
        table, doing = self._table(), f'set performance mode "{mode}"'
        # A refusal may only mean that the id died in an NPU restart that no call has met yet.
        if self._id is None or _set(table, self._id, _clocks(self._id, vote)):
            created = ffi.new("uint32_t *")
            table.call("createPowerConfigId", *self._place, created, doing=doing)
            if status := _set(table, created[0], _clocks(created[0], vote)):
                table.status("destroyPowerConfigId", created[0])
                raise error_for(status, who=table.who, doing=doing, error=QnnError)
            self.withdraw()
            self._id = created[0]
        self._poll(table, vote.polling)

    def withdraw(self) -> None:
        """Withdraw this client's request for a performance mode, if it has made one.

        Errors are ignored, since QNN's id for the request is invalid after an NPU restart.
        """
        if self._id is not None:
            with suppress(QnnError):
                table = self._table()
                self._poll(table, 0)
                table.status("destroyPowerConfigId", self._id)
            self._id, self._polling = None, 0

    def _poll(self, table: Table, microseconds: int) -> None:
        """Ask that the CPU spin for `microseconds` for each of the NPU's results before it sleeps.

        0 turns that off. `table` has QNN's functions for power control. A refusal is ignored.
        """
        if microseconds != self._polling:
            config = ffi.new("QnnHtpPerfInfrastructure_PowerConfig_t *", [_RPC_POLLING_TIME])
            config.rpcPollingTimeConfig = microseconds
            # Older chips cannot poll. The clocks are what matters, so a refusal is no failure.
            if _set(table, self._id, config) == 0:
                self._polling = microseconds

    def _table(self) -> Table:
        library = self._library
        found = ffi.new("QnnHtpDevice_Infrastructure_t **")
        library.call("deviceGetInfrastructure", found, doing="reach its power control")
        return Table(library.who, found[0].perfInfra, None)


def _clocks(client: int, vote: _Vote) -> CData:
    """Make QNN's struct that asks the NPU for the clock and sleep settings in `vote`.

    `client` is the id that QNN's power control gave to the one who asks.
    """
    config = ffi.new("QnnHtpPerfInfrastructure_PowerConfig_t *", [_DCVS_V3])
    dcvs = config.dcvsV3Config
    dcvs.contextId, dcvs.powerMode = client, vote.policy
    dcvs.setDcvsEnable, dcvs.dcvsEnable = True, vote.scaling
    dcvs.setSleepLatency, dcvs.sleepLatency = True, vote.sleep_latency
    dcvs.setBusParams = dcvs.setCoreParams = True
    for end in ("Min", "Target", "Max"):
        setattr(dcvs, f"busVoltageCorner{end}", vote.corner)
        setattr(dcvs, f"coreVoltageCorner{end}", vote.corner)
    return config


def _set(table: Table, client: int | None, config: CData) -> int:
    """Send one power `config` to QNN, and return its status, which is 0 for success.

    `table` has QNN's functions for power control, and `client` is the id that they gave this
    client.
    """
    return table.status("setPowerConfig", client, ffi.new("void *[]", [config, ffi.NULL]))

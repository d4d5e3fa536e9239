"""`Op` and `OpStatistics`. Programs unpack them, so their fields are fixed: the rest is beside."""

from typing import Any, NamedTuple, Self, TypeVar

from ._details import NO_DETAIL, Detail, Shapes


class _Described:
    """What the compiler noted of an op. Each is ``None`` where it is not known."""

    _detail: Detail = NO_DETAIL

    @property
    def module(self) -> str | None:
        """The PyTorch module that it came from, such as ``"encoder.layer.0.attention"``."""
        return self._detail.module

    @property
    def input_shapes(self) -> Shapes | None:
        """Weights included, and in the backend's layout."""
        return self._detail.input_shapes

    @property
    def output_shapes(self) -> Shapes | None:
        return self._detail.output_shapes

    @property
    def dtype(self) -> str | None:
        """Of its first output, as the graph declares it."""
        return self._detail.dtype

    def _replace(self, /, **changes: Any) -> Self:
        changed: Self = super()._replace(**changes)  # type: ignore[misc]
        vars(changed).update(vars(self))
        return changed

    __replace__ = _replace


_Row = TypeVar("_Row", bound=_Described)


def beside(row: _Row, **attributes: Any) -> _Row:
    """Give a new row the attributes that are not among its fields."""
    vars(row).update(attributes)
    return row


class _OpFields(NamedTuple):
    name: str
    type: str | None
    cycles: int | None
    duration: float | None
    estimated: bool
    node: str


class Op(_Described, _OpFields):
    """One op of a run.

    ``name`` and ``type`` are the model's own where aioqnn compiled or composed it; otherwise
    ``name`` is ``node``, QNN's name for the op, and ``type`` is ``None``. ``duration`` is in
    seconds. It is ``estimated`` when it is the op's share, by cycles, of the accelerator's time.
    """

    host: bool = False
    """It ran in ONNX Runtime, and has an equal share of the time of its part."""
    _own_name: str | None = None  # while it is counted under the name of its fused group


class _StatisticsFields(NamedTuple):
    name: str
    type: str | None
    op_count: int
    share: float
    cycles: int | None
    cycles_p95: int | None
    duration: float | None
    duration_p95: float | None
    estimated: bool


class OpStatistics(_Described, _StatisticsFields):
    """What an op, or a group of ``op_count`` ops, costs in one run.

    ``cycles`` and ``duration`` (seconds) are medians over the runs, and ``share`` is the part of
    all the medians that falls here, from 0 to 1.
    """

    fused: tuple[str, ...] = ()
    """In a row of ``by_op(fused=True)``, the names of the other ops that ran as one with it."""


def shown_type(op: Op) -> str | None:
    """Its type in reports, which marks an op that ran on the host."""
    return f"{op.type or '(unknown)'} (host)" if op.host else op.type


def shown_shapes(row: Op | OpStatistics) -> str | None:
    """Such as ``1x8, 8x4 -> 1x4``."""
    if row.input_shapes is None or row.output_shapes is None:
        return None
    return f"{shapes_text(row.input_shapes)} -> {shapes_text(row.output_shapes)}"


def shapes_text(shapes: Shapes) -> str:
    """A size that depends on the data, which is kept as -1, shows as ``?``."""
    texts = ("x".join("?" if size < 0 else str(size) for size in shape) for shape in shapes)
    return ", ".join(text or "scalar" for text in texts)

"""The rows of a profile: `Op` is one op's cost in a call, and `OpStatistics` covers many calls."""

from typing import Any, NamedTuple

from ._details import Shapes


class Op(NamedTuple):
    """One op in a profiled call, with what it cost.

    Where aioqnn compiled or composed the model, ``name`` is the model's own name for the op, and
    ``type`` is QNN's op type, such as ``Conv2d``, or ONNX's for an op on the host. Otherwise
    ``name`` is usually ``node``, QNN's name for the op, and ``type`` is ``None``. ``cycles`` is the
    accelerator's count and ``duration`` is in seconds, and either is ``None`` if unknown.
    ``estimated`` is true if the duration was not measured. It is then the op's share, by cycles, of
    the accelerator's time, or on the host an equal share of its part's time.

    The other fields describe the op: its PyTorch ``module``, its shapes and ``dtype``, the ops that
    read its outputs, whether the compiler ``inserted`` it, and whether it ran on the ``host``.
    """

    name: str
    type: str | None
    cycles: int | None
    duration: float | None
    estimated: bool
    node: str
    module: str | None = None
    """The PyTorch module that it came from, such as ``"encoder.layer.0.attention"``, if known."""
    input_shapes: Shapes | None = None
    """The shapes of its inputs, weights included, in the backend's layout, if known."""
    output_shapes: Shapes | None = None
    dtype: str | None = None
    """The type of its first output, as the graph declares it, if known."""
    readers: tuple[str, ...] | None = None
    """The ``node`` of each op that reads its outputs, if known."""
    inserted: bool = False
    """Whether the compiler added it, so that it stands for no node of the model."""
    host: bool = False
    """Whether it ran in ONNX Runtime. It then has an equal share of the time of its part."""


class OpStatistics(NamedTuple):
    """A row of a profile's summary: what one op, or a group of ``op_count`` ops, costs in a call.

    ``name`` is that of the op, or the type, prefix or module that the group shares. ``cycles`` and
    ``duration`` (seconds) are medians over the profiled calls, and ``cycles_p95`` and
    ``duration_p95`` are 95th percentiles. ``estimated`` is true if an op's duration was not
    measured. ``share`` is this row's fraction of the cost of all rows, from 0 to 1. ``module``, the
    shapes, ``dtype`` and ``fused`` describe a single op, so only the rows of ``by_op()`` have them
    filled in.
    """

    name: str
    type: str | None
    op_count: int
    share: float
    cycles: int | None
    cycles_p95: int | None
    duration: float | None
    duration_p95: float | None
    estimated: bool
    module: str | None = None
    input_shapes: Shapes | None = None
    output_shapes: Shapes | None = None
    dtype: str | None = None
    fused: tuple[str, ...] = ()
    """The names of the other ops that ran as one with it."""


#: The fields that every row of statistics has, whatever it groups by.
FIGURES = OpStatistics._fields[: OpStatistics._fields.index("module")]


def description_of(op: Op) -> dict[str, Any]:
    """An op's module, input shapes, output shapes and dtype, as a dict.

    The keys are the names that those fields have in both `Op` and `OpStatistics`.
    """
    return {
        name: getattr(op, name) for name in ("module", "input_shapes", "output_shapes", "dtype")
    }


def shown_type(op: Op) -> str | None:
    """An op's type as reports show it, with " (host)" added if the op ran on the host.

    It is None for an op on the backend whose type is unknown.
    """
    return f"{op.type or '(unknown)'} (host)" if op.host else op.type


def shown_shapes(row: Op | OpStatistics) -> str | None:
    """An op's input and output shapes as text, such as ``1x8, 8x4 -> 1x4``, or None if unknown."""
    if row.input_shapes is None or row.output_shapes is None:
        return None
    return f"{shapes_text(row.input_shapes)} -> {shapes_text(row.output_shapes)}"


def shapes_text(shapes: Shapes) -> str:
    """Format tensor shapes as text, such as ``1x8, 8x4``.

    A dimension that depends on the data, which is stored as -1, shows as ``?``.
    """
    texts = ("x".join("?" if size < 0 else str(size) for size in shape) for shape in shapes)
    return ", ".join(text or "scalar" for text in texts)

"""The accuracy report: what was found by comparing a compiled model with the CPU."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypeAlias

VERSION = 1

Kind: TypeAlias = Literal[
    "range", "differs", "rounding", "scale", "crash", "padding", "loss", "hazard"
]

#: How the note starts that says why a random model's outputs are not the CPU's.
RANDOM = "It is random"
#: How the note starts that says how far off the outputs are, though no node is at fault.
OUTPUTS_OFF = "Its outputs are up to"

_MOST_ROWS = 12


@dataclass(frozen=True)
class OutputAccuracy:
    """How far one output is from the CPU's, on the inputs where it was furthest.

    `cosine` is the cosine similarity of the two, and `max_error` the largest absolute error of any
    value. `relative_error` is that error as a share of the largest value that the CPU gave.
    """

    cosine: float
    max_error: float
    relative_error: float


@dataclass(frozen=True)
class Culprit:
    """A node that the accuracy check found at fault, with the cause and a remedy.

    ``node`` and ``op_type`` are the node's name and type, and ``node`` is empty for a fault of the
    whole model. ``cause`` continues a sentence that starts with the node's name, and ``remedy``
    says what to do. ``kind`` classes the fault in a word, such as "range" or "crash". A "hazard" is
    a node that is known to be wrong on some values, though the check may not have reached them.
    """

    node: str
    op_type: str
    cause: str
    remedy: str
    kind: Kind = "differs"

    def __str__(self) -> str:
        if self.node:
            return f'{self.op_type} "{self.node}" {self.cause}. {self.remedy}.'
        return f"{self.cause[:1].upper()}{self.cause[1:]}. {self.remedy}."


@dataclass(frozen=True)
class LayerAccuracy:
    """How far one node's output is from the CPU's, as a share of its largest value.

    `node` and `op_type` are the node's name and type. `error` includes the errors of the nodes
    before it. `own_error` is its error when it is given the CPU's inputs, or None if that could not
    be measured.
    """

    node: str
    op_type: str
    error: float
    own_error: float | None


@dataclass(frozen=True)
class AccuracyReport:
    """The result of comparing a compiled model's outputs with the CPU's. It prints as a table.

    ``model`` is the model's name. ``where`` and ``inputs`` say in words which backend ran it, and
    on what. ``outputs`` has the error of each output. It is empty if nothing could be compared, and
    ``notes`` then says why. ``layers`` has the error of each node, if that was asked for.

    ``culprits`` has the faults that remain, and ``moved`` the nodes that were at fault and now run
    on the host. ``waiting`` has the nodes whose rounding spoilt the outputs on sample inputs: they
    are at fault only if real inputs show the same. ``host_only`` is true if nothing was compared
    and nothing needs to be: the whole model runs as it was written on ONNX Runtime's CPU, which is
    the reference.
    """

    model: str
    where: str
    inputs: str
    outputs: Mapping[str, OutputAccuracy] = field(default_factory=dict)
    culprits: tuple[Culprit, ...] = ()
    moved: tuple[Culprit, ...] = ()
    notes: tuple[str, ...] = ()
    layers: tuple[LayerAccuracy, ...] = ()
    waiting: tuple[Culprit, ...] = ()
    host_only: bool = False

    @property
    def checked(self) -> bool:
        """Whether the model's outputs were compared with the CPU's, or are the CPU's own."""
        return bool(self.outputs) or self.host_only

    @property
    def ok(self) -> bool:
        """Whether the model was checked, and no fault remains.

        Nodes that were at fault and have moved to the host do not count, and nor do those in
        `waiting`.
        """
        return self.checked and not self.culprits

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON's types. An error that is infinite or NaN is None."""
        return {"version": VERSION, "ok": self.ok, **_plain(asdict(self))}

    @property
    def verdict(self) -> str:
        """The report in one sentence: the model is sound, is unchecked, is wrong or may be wrong.

        The sentence also says which backend ran the model, and on what inputs.
        """
        verdict = "is sound" if self.checked else "is unchecked"
        if self.culprits:
            is_sure = any(one.kind != "hazard" for one in self.culprits)
            verdict = "is wrong" if is_sure else "may be wrong"
        return f"{self.model} {verdict} on {self.where}, with {self.inputs}."

    def __str__(self) -> str:
        lines = [self.verdict]
        if self.outputs:
            worst_first = sorted(self.outputs.items(), key=lambda pair: -pair[1].relative_error)
            rows = worst_first if len(worst_first) > _MOST_ROWS else [*self.outputs.items()]
            width = max(len("output"), *(len(name) for name, _ in rows[:_MOST_ROWS]))
            heading = f"{'output':<{width}}  {'cosine':>9}  {'largest error':>13}  {'of peak':>8}"
            table = [
                f"{name:<{width}}  {one.cosine:>9.6f}  {one.max_error:>13.3g}  "
                f"{share(one.relative_error):>8}"
                for name, one in rows
            ]
            lines += ["", heading, *_first(table)]
        if self.culprits:
            lines += ["", "At fault:", *_first([f"  {one}" for one in self.culprits])]
        if self.moved:
            moved = [f"  {one}".removesuffix(f" {one.remedy}.") for one in self.moved]
            lines += ["", "Moved to the host:", *_first(moved)]
        if self.waiting:
            waiting = [f"  {one}".removesuffix(f" {one.remedy}.") for one in self.waiting]
            lines += ["", "At fault if real inputs show the same:", *_first(waiting)]
        return "\n".join([*lines, "", *self.notes]).rstrip()


def share(error: float) -> str:
    """Format a relative `error` as a percentage ("2.5%"), or from 10 on as a multiple ("12x").

    An error of 1 is 100%. One that is infinite or NaN gives "infinite".
    """
    if error < 10:
        return f"{error:.2%}" if error < 0.01 else f"{error:.1%}"
    return f"{error:.3g}x" if math.isfinite(error) else "infinite"


def report_from_dict(saved: Any) -> AccuracyReport | None:
    """Rebuild an accuracy report from the dict that its `to_dict` gave.

    Returns None if `saved` is damaged or of another version.
    """

    def numbers(one: dict[str, Any]) -> dict[str, Any]:
        return {k: math.inf if v is None and k != "own_error" else v for k, v in one.items()}

    try:
        if saved["version"] != VERSION:
            return None
        return AccuracyReport(
            saved["model"],
            saved["where"],
            saved["inputs"],
            {name: OutputAccuracy(**numbers(one)) for name, one in saved["outputs"].items()},
            tuple(Culprit(**one) for one in saved["culprits"]),
            tuple(Culprit(**one) for one in saved["moved"]),
            tuple(saved["notes"]),
            tuple(LayerAccuracy(**numbers(one)) for one in saved["layers"]),
            tuple(Culprit(**one) for one in saved.get("waiting", ())),
            saved.get("host_only", False),
        )
    except (TypeError, KeyError, AttributeError):
        return None


def including(report: AccuracyReport, *culprits: Culprit) -> AccuracyReport:
    """A copy of a report with more culprits."""
    return replace(report, culprits=(*report.culprits, *culprits))


def combined(reports: Sequence[AccuracyReport]) -> AccuracyReport:
    """Merge several reports on one model, such as one for each size, into one.

    Each output keeps its worst result, and the nodes at fault and the notes are pooled, without
    repeats. The other fields come from one of the reports, by preference one with a fault.
    """
    outputs: dict[str, OutputAccuracy] = {}
    for name, one in (pair for report in reports for pair in report.outputs.items()):
        if name not in outputs or one.relative_error > outputs[name].relative_error:
            outputs[name] = one

    def once(culprits: list[Culprit]) -> tuple[Culprit, ...]:
        return tuple({(one.node, one.kind): one for one in culprits}.values())

    return replace(
        min(reports, key=lambda report: (not report.inputs, not report.culprits, report.ok)),
        outputs=outputs,
        culprits=once([one for report in reports for one in report.culprits]),
        moved=once([one for report in reports for one in report.moved]),
        waiting=once([one for report in reports for one in report.waiting]),
        notes=tuple(dict.fromkeys(note for report in reports for note in report.notes)),
    )


def _first(lines: list[str]) -> list[str]:
    """The first 12 of `lines`, followed by a line that counts the rest if there are more."""
    more = len(lines) - _MOST_ROWS
    return [*lines[:_MOST_ROWS], f"  and {more} more"] if more > 0 else lines


def _plain(value: Any) -> Any:
    """Convert to JSON's types, with None for infinities and NaN."""
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(one) for one in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

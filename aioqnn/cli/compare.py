"""``aioqnn compare``: compares two profiles of a model, and lists the ops that got slower."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from aioqnn._words import plural
from aioqnn.cli import terminal
from aioqnn.cli.parameters import JsonOption
from aioqnn.cli.status import Status
from aioqnn.errors import InputError
from aioqnn.profile import Profile
from aioqnn.profile._reports import files, text
from aioqnn.profile._reports.compare import Change, Comparison, compare_profiles


def compare(
    before: Annotated[Path, Argument(help="The baseline: a saved profile, or a profiling CSV.")],
    after: Annotated[Path, Argument(help="The profile to judge.")],
    threshold: Annotated[
        float, Option(min=0, metavar="PERCENT", help="A slowdown beyond this counts.")
    ] = 10,
    min_share: Annotated[
        float, Option(min=0, metavar="PERCENT", help="Ignore changes below this share of a run.")
    ] = 1,
    top: Annotated[int, Option(min=1, help="How many changed ops to list.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """Compare two profiles op by op. Exits with 1 if an op, or the whole run, got slower."""
    if not (threshold < float("inf") and min_share < float("inf")):  # NaN would pass anything
        raise InputError("--threshold and --min-share must be numbers.")
    old, new = _load(before), _load(after)
    result = compare_profiles(old, new, threshold / 100, min_share / 100)
    for label in ("backend", "soc", "emulated"):
        if len(values := {getattr(old, label), getattr(new, label)} - {None}) > 1:
            listed = " and ".join(sorted(map(str, values)))
            terminal.note("warning", f"the profiles differ in '{label}' ({listed}).")
    if not any(op.before is not None and op.after is not None for op in result.ops):
        terminal.note("warning", "the profiles have no op in common: only totals are compared.")

    timed_ops = (*old.ops, *new.ops) if result.unit == "seconds" and result.ops else ()
    estimated = any(op.estimated for op in timed_ops)
    if as_json:
        terminal.print_json(
            {
                "slower": result.slower,
                "unit": result.unit,
                "estimated": estimated,
                "emulated": {"before": old.emulated, "after": new.emulated},
                "total": result.total._asdict(),
                "ops": [op._asdict() for op in result.ops],
                "fused_ops": [group._asdict() for group in result.groups],
            }
        )
    else:
        notes = [note for note in text.caveats(old, new) if estimated or note != text.ESTIMATED]
        heads = [f"before: {text.headline(old)}", f"after:  {text.headline(new)}"]
        terminal.say_lines("\n".join([*heads, "", *_table(result, top, estimated), *notes]))
    if result.slower:
        raise Exit(Status.FINDING)


def _load(path: Path) -> Profile:
    if path.is_file() and not files.holds_profile(path):
        raise InputError(
            f"{path} is not a profile. For a model, first run: aioqnn profile MODEL --save FILE"
        )
    return Profile.load(path)


def _table(result: Comparison, top: int, estimated: bool) -> list[str]:
    """The lines of a table of the ops that changed between two profiles, and then the verdict.

    `result` is their comparison. The table has at most `top` ops, with the slower ones first and
    then by the size of the change, and a row for the whole run. `estimated` says that the ops'
    times were estimated from cycles, and they are then marked as such.
    """

    def cost(value: float | None, is_estimate: bool) -> str:
        if result.unit == "seconds":
            return text.seconds(value, is_estimate)
        return text.count(None if value is None else round(value))

    def cells(change: Change, is_estimate: bool) -> list[str]:
        name, op_type, old, new, verdict = change
        return [
            text.shorten(name),
            text.shorten(op_type or "-"),
            verdict,
            cost(old, is_estimate),
            cost(new, is_estimate),
            f"{new / old - 1:+.1%}" if old and new is not None else "-",
        ]

    changed = [op for op in result.groups if op.verdict != "same"]
    # The slower ones decide, so they are cut last.
    changed.sort(key=lambda op: (op.verdict != "slower", -abs((op.after or 0) - (op.before or 0))))
    rows = [*(cells(op, estimated) for op in changed[:top]), cells(result.total, False)]
    unit = " (cycles)" * (result.unit == "cycles")
    lines = text.columns(("op", "type", "", f"before{unit}", f"after{unit}", "change"), rows, 3)
    if len(changed) > top:
        lines.append(f"and {len(changed) - top:,} more that changed")
    slower = sum(op.verdict == "slower" for op in result.groups)
    verdict = f"{plural(slower, 'op')} got slower." if slower else "The whole got slower."
    return [*lines, "", verdict if result.slower else "Nothing got slower."]

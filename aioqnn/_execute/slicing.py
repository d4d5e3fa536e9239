"""Decides whether a batch that is a multiple of the compiled size may run in slices."""

from .._model.evidence import Evidence


def why_not_sliced(rows: Evidence | None, vouched: bool | None) -> str:
    """Say why a larger batch may not run in slices, and what to do instead. Returns "" if it may.

    A slice is a piece of the batch that has the compiled batch size, and runs alone. `rows` is what
    the check found on whether a batch's rows are independent. It is None for a model that did not
    come from ONNX, which may always be sliced. `vouched` is the user's option ``batch_multiples``.
    That allows slices where the check showed nothing, but not where it found harm.
    """
    if rows is None or rows.harmless or (vouched and rows.harmless is None):
        return ""
    remedy = "Load the ONNX model with this call's size in dims, or export it for that size."
    if rows.harmless is False:
        return f"It cannot run in slices: the check found that {rows.cause}. {remedy}"
    return (
        f"Running it in slices is not known to leave the answer as it is: {rows.cause}. {remedy} "
        "Or, if its rows are independent, give them in separate calls: in Python, "
        "Options(batch_multiples=True) does that for you."
    )

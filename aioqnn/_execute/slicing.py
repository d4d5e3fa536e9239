"""Whether a call with a multiple of the batch size may run in slices."""

from .._model.evidence import Evidence


def why_not_sliced(rows: Evidence | None, vouched: bool | None) -> str:
    """Why a larger batch may not run in slices, with a remedy. It is empty if it may.

    `vouched` is the option ``batch_multiples``. It stands in for a check that showed nothing, but
    never overrules one that found harm.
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

"""A model with its inputs and right answers, and how far a result is from those."""

import functools
from typing import NamedTuple

import numpy as np
import onnxruntime

#: A float output is wrong if an element is off by more than this share of the output's peak.
TOLERANCE = 0.02
_PEAK_OF_ZEROS = 0.1


class Case(NamedTuple):
    name: str
    model: bytes
    inputs: dict
    expected: dict
    passes_on_cpu: bool = True


@functools.lru_cache(1)
def _session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], enable_fallback=False
    )


def on_cpu(model: bytes, inputs: dict) -> dict:
    session = _session(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def error(outputs: dict, expected: dict, *, only_finite: bool = False) -> float:
    """The largest error in any output, as a share of that output's expected peak.

    It is infinite if a shape, a dtype or an integer differs. So it is if an expected NaN or
    infinity is missing, unless `only_finite` is true.
    """
    return max(_error(outputs[name], one, only_finite) for name, one in expected.items())


def distances(
    actual: np.ndarray, expected: np.ndarray, *, is_probability: bool = False
) -> tuple[float, float]:
    """The RMS error as a share of the RMS, and the largest error as a share of the peak.

    A value that is NaN or infinite on one side must be the same on the other.
    """
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.isfinite(actual[finite]).all():
        return np.inf, np.inf
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf, np.inf
    if not finite.any():
        return 0.0, 0.0
    wanted = expected[finite].astype(np.float64)
    off = np.abs(actual[finite] - wanted)
    rms, peak = (1, 1) if is_probability else (np.sqrt(np.mean(wanted**2)), np.abs(wanted).max())
    return np.sqrt(np.mean(off**2)) / (rms or _PEAK_OF_ZEROS), off.max() / (peak or _PEAK_OF_ZEROS)


def cosine(actual: np.ndarray, expected: np.ndarray) -> float:
    got, wanted = (one.astype(np.float64).ravel() for one in (actual, expected))
    return got @ wanted / (np.linalg.norm(got) * np.linalg.norm(wanted) or 1)


def agrees(actual: np.ndarray, expected: np.ndarray, *, is_probability: bool = False) -> bool:
    """Whether a result passes the rule of docs/accuracy.md.

    The rule is written again here, so that aioqnn's own code does not judge itself.
    """
    rms, worst = distances(actual, expected, is_probability=is_probability)
    return bool(rms <= 0.08 and worst <= 0.25)


def steps(outputs: dict, expected: dict) -> float:
    """The largest difference, which for quantized codes is a number of steps."""
    pairs = [(outputs[name], one.astype(np.float64)) for name, one in expected.items()]
    if any(actual.shape != one.shape for actual, one in pairs):
        return np.inf
    return float(max(np.abs(actual - one).max(initial=0) for actual, one in pairs))


def _error(actual: np.ndarray, expected: np.ndarray, only_finite: bool) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    finite = np.isfinite(expected)
    if not only_finite and not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    got, wanted = (one[finite].astype(np.float64) for one in (actual, expected))
    distance = np.nan_to_num(np.abs(got - wanted), nan=np.inf, posinf=np.inf)
    return float(distance.max(initial=0) / (np.abs(wanted).max(initial=0) or _PEAK_OF_ZEROS))

"""The errors for a plain ONNX model that cannot be compiled."""

from collections.abc import Mapping, Sequence

from onnx import NodeProto

from ..._formats.onnx.names import described
from ..._model.host_work import FOR_CPUS
from ..._subprocess.log import in_utf8
from ..._subprocess.messages.spec import CompileSpec
from ..._words import quoted
from ...errors import ModelError
from ..graph.ops import users_op_type
from ..provider.results import Failed


def lacks_floats(printed: bytes) -> bool:
    """Whether the backend's log, `printed`, says that the chip can compute only in integers."""
    return b"doesn't support FP16" in in_utf8(printed)


def check_log(spec: CompileSpec, log: bytes) -> None:
    """Raise `ModelError` if `log`, the compiler's output, shows that the backend did not start.

    The error names the model and the target that are in `spec`.
    """
    label, target = spec.label, spec.target.describe()
    # ONNX Runtime answers a backend that does not start by leaving every node on the CPU.
    if b"SetupBackend failed" in in_utf8(log):
        raise ModelError(
            f"{label} cannot be compiled, because {target} does not start. Check soc= "
            "and the options, and that this machine and SDK have that backend."
        )


def node_error(
    spec: CompileSpec,
    nodes: Sequence[NodeProto],
    faults: Mapping[str, str],
    printed: bytes,
    log: Sequence[str] = (),
) -> ModelError:
    """Make the error for a model with nodes that do not compile.

    It names the model and the target in `spec`, and the first failing node, since that often causes
    the rest. `nodes` are the model's, in order, and `faults` maps the name of each failing node to
    the reason. `printed` is the child's whole log. If that shows that the chip lacks floats, the
    error says to quantize the model. The lines in `log` are attached to the error.
    """
    first = next(node for node in nodes if node.name in faults)
    name = described(first.name, users_op_type(first))
    if lacks_floats(printed):
        return ModelError(
            f"{spec.label} computes in floats, and {spec.target.describe()} has only integers. "
            "Quantize it to a QDQ model, as with `aioqnn quantize`, or choose another soc=. Or "
            f'pass fallback="cpu" to run {name}, the first node '
            "at fault, and those like it on the host.",
            log=log,
        )
    other = "change the model there"
    if any(node.op_type in FOR_CPUS for node in nodes if node.name in faults):
        other = "take the model's float or QDQ variant: this one is quantized dynamically, for CPUs"
    return ModelError(
        f"{spec.label} cannot run wholly on {spec.target.describe()}: "
        f"{name} {faults[first.name]}. "
        f'Pass fallback="cpu" to run such nodes on the host, or {other}.',
        log=log,
    )


def outputs_error(spec: CompileSpec, names: Sequence[str]) -> ModelError:
    return ModelError(
        f"{spec.label} has outputs that a QNN graph cannot give, because they are constants or "
        f'inputs passed straight through: {quoted(names)}. Pass fallback="cpu" to have the host '
        "give them, or export the model without them."
    )


def model_error(spec: CompileSpec, failure: Failed) -> ModelError:
    return ModelError(
        f"{spec.label} cannot be compiled for {spec.target.describe()}: {failure.cause}. "
        "Check that it is a valid ONNX model with these dims, and that the SoC has its ops and "
        "data types.",
        log=failure.log,
    )


def host_weights_error(spec: CompileSpec) -> ModelError:
    return ModelError(
        f"the nodes of {spec.label} that must run on the host have over 2 GiB of weights, which is "
        "all that one ONNX file holds. Split the model, and load each piece by itself."
    )

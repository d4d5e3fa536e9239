"""Compiles a plain ONNX model, checks it, moves faulty nodes to the host, and repeats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from .._cache.contents import model_of
from .._formats.onnx.names import users_name
from .._model.agreement import OutputRule
from .._model.arrays import Tensors
from .._model.evidence import Evidence
from .._model.host_work import nodes_on_host
from .._model.model import Model, Stages
from .._model.parts import SplitModel
from .._model.report import AccuracyReport, Culprit
from .._subprocess.interruptions import Interruption
from .._subprocess.journal import Failure, Journal
from .._subprocess.messages.record import Cached, CheckRequest, Outcome, Record
from .._subprocess.messages.spec import RAN_ON_CPU, CompileSpec
from ..errors import DeviceFullError
from .accuracy.causes import Fault, absurd_scales
from .accuracy.checker import Checker
from .accuracy.layers import similar_nodes
from .accuracy.probes import SubgraphRunner, contents_built
from .accuracy.reference import ReferenceModel
from .graph.model import ModelGraph
from .graph.ops import users_op_type
from .padding.rows import probe_rows
from .partition.placing import place_prepared, prepare_and_try, prepared_for
from .provider.compile import provider_drives_backend
from .simplify import Prepared

# Garbage from one fault can hide the next. From this round on, nodes similar to a culprit move too.
_SIMILAR_NODES_FROM_ROUND = 2
_ALL_NODES_FROM_ROUND = 8  # from this round on, every node moves to the host
_HOST_ONLY = "All of it runs on ONNX Runtime's CPU, which is the reference, so it needs no check."


def compile_and_check(
    journal: Journal,
    spec: CompileSpec,
    request: CheckRequest | None,
    cached: Cached | None,
    stages: Stages,
) -> tuple[Outcome, Evidence | None]:
    """Compile the ONNX model of `spec`, and check it against the CPU if there is a `request`.

    `cached` is the model from an earlier compile, if any. It is checked first, and compiled again
    only if nodes must move to the host. Timings are added to `stages`. The CPU's share of the check
    runs at the same time as the compile if it can.

    Returns a pair. The first has the compiled files, if anything was compiled, and what the checks
    found. The second says whether the rows of a batch are independent, so that a larger batch may
    be split over several runs. It is None with no `request`.
    """
    model, record = cached or (None, None)
    started: dict[bool, Callable[[], tuple[Checker, Evidence] | None]] = {}

    def start_on_cpu(prepared: Prepared, stale: bool) -> None:
        def work(own: Journal) -> tuple[Checker, Evidence]:
            assert request
            checker = _checker(own, spec, request, prepared, stale)
            checker.run_on_cpu()
            checker.continue_in(journal)
            if not isinstance(checker.reference, Failure):
                journal.say(RAN_ON_CPU)
            return checker, _probe_rows(own, spec, request.inputs)

        libraries_opened()
        if request:
            started[stale] = journal.start_ahead(work)

    with stages.timing("compile.onnx"):
        if record is None:
            journal.say("Compiling it")
            libraries_opened = journal.start_ahead(lambda _: provider_drives_backend(spec))
            prepared, stale = prepare_and_try(spec, journal.folder, start_on_cpu)
            record = _first_record(spec, prepared, stale)
        else:
            prepared = prepared_for(spec, record.stale, journal.folder)
    # What was found with shapes that then turned out wrong is of no use.
    found = {stale: wait() for stale, wait in started.items()}.get(record.stale)
    checker, rows = found or (None, None)
    if request and not checker:
        checker = _checker(journal, spec, request, prepared, record.stale)
    outcome = _until_sound(journal, spec, request, checker, prepared, model, record, stages)
    with stages.timing("compile.compare"):
        if request and rows is None:
            rows = _probe_rows(journal, spec, request.inputs)
    return outcome, rows


def _until_sound(
    journal: Journal,
    spec: CompileSpec,
    request: CheckRequest | None,
    checker: Checker | None,
    prepared: Prepared,
    model: Model | SplitModel | None,
    record: Record,
    stages: Stages,
) -> Outcome:
    """Compile and check a `prepared` model in rounds, until no more nodes must move to the host.

    `model` is the compiled model if the cache had one, and `record` says which nodes are on the
    host so far. If the options of `spec` allow the CPU fallback, each round moves the nodes at
    fault to the host. Otherwise there is one round, whose faults are left in the report. Without a
    `request` for a check and the `checker` that runs it, the model is only compiled. Timings are
    added to `stages`.

    Returns the compiled files, if anything was compiled, with the record of what the checks found.
    If the device is too full to run the check, the result holds that error and no new report. If
    nothing was compiled either, the error ends the child's work instead.
    """
    contents = None
    for number in range(_ALL_NODES_FROM_ROUND + 2):
        if model is None:
            placed = spec._replace(host=record.host)
            with stages.timing("compile.onnx"):
                built = place_prepared(placed, prepared, journal.folder, journal.folder / "log")
            stages += built.stages
            contents = contents_built(spec, built, journal.folder)
            model = model_of(contents, spec.source.name, spec.target.system_library)
        if not request or not checker:
            break
        with stages.timing("compile.compare"):
            probe = SubgraphRunner(journal, spec, prepared, checker.runner, nodes_on_host(model))
            try:
                result = checker.check(model, probe, sorted(record.host))
            except Interruption as interruption:
                if not (contents and isinstance(interruption.error, DeviceFullError)):
                    raise
                # It is kept without a report, so the next load checks it and compiles nothing.
                return Outcome(contents, record, record, stages, interruption.error)
        report, faults = result.report, result.faults
        if not report.outputs and not prepared.applied and _is_host_only(model):
            report = replace(report, host_only=True, notes=(_HOST_ONLY, *report.notes[:1]))
        moving = {}
        if spec.options.fallback and faults:
            graph = ModelGraph(prepared.proto, prepared.folder)
            moving = _nodes_to_move(graph, faults, record.host, number)
        if not moving:
            checked = record.with_report(request.key, report)
            checked = checked._replace(rules=_rules_for_calls(checker, report))
            return Outcome(contents, checked, checked if result.lasting else record, stages)
        journal.say(f"Moving {len(moving)} nodes to the host, and compiling it again")
        moved = (*record.moved, *report.culprits)
        record = record._replace(host={**record.host, **moving}, moved=moved, reports={})
        model = None
    return Outcome(contents, record, record, stages)


def _probe_rows(journal: Journal, spec: CompileSpec, given: Sequence[Tensors]) -> Evidence:
    """Find out on the CPU whether the rows of a batch are independent of one another.

    If they are, a batch larger than the compiled one may be split over several runs. The model is
    that of `spec`. `given` has the user's sets of inputs to try, if any. Returns yes, no or
    unknown, with the cause. It is unknown if the probe crashes.
    """
    found = journal.step("rows", lambda _: probe_rows(spec.source, spec.label, spec.dims, given))
    if isinstance(found, Failure):
        return Evidence(None, f"the check of that failed ({found.text})")
    return found


def _rules_for_calls(checker: Checker, report: AccuracyReport) -> dict[str, OutputRule]:
    """Give the rule by which each output of a real call is compared with the CPU's, by output name.

    The rules come from `checker`, and `report` is the result of its check at load. If that check
    could not compare any output, as when the samples do not suit the model, real calls are usually
    still compared. In three such cases they are not, and the result is empty. The whole model may
    be on the host. The CPU may have crashed, which in a real call would end the application. Or the
    model may have random outputs, which can only be judged by its inner tensors.
    """
    rules = checker.rules()
    if report.outputs:
        return rules
    has_crashed = isinstance(checker.reference, Failure) and checker.reference.kind == "crash"
    is_random = any(rule.kind == "random" for rule in rules.values())
    return {} if has_crashed or is_random or report.host_only else rules


def _is_host_only(model: Model | SplitModel) -> bool:
    return isinstance(model, SplitModel) and not model.binaries


def _first_record(spec: CompileSpec, prepared: Prepared, stale: bool) -> Record:
    """Start the record of a model's checks with the faults that show without running it.

    These are the hazards of `prepared`, and any absurd quantization scales. If `spec` allows the
    CPU fallback, their nodes are marked to run on the host. Otherwise they are only listed as known
    faults. `stale` is stored in the record, and says that the shapes which the file declares were
    wrong.
    """
    known, moved, host = list[Culprit](), list[Culprit](), dict[str, str]()
    for name, culprit in absurd_scales(prepared.proto):
        if spec.options.fallback:
            moved.append(culprit)
            host[name] = culprit.cause
        else:
            known.append(culprit)
    op_types = {node.name: users_op_type(node) for node in prepared.proto.graph.node}
    for hazard in prepared.hazards:
        name, op_type, cause = users_name(hazard.node), op_types[hazard.node], hazard.cause
        culprit = Culprit(name, op_type, cause, hazard.remedy.rstrip("."), "hazard")
        if not spec.options.fallback:
            known.append(culprit)
            continue
        moved.append(culprit)
        follows = f'goes with {op_type} "{name}", which {cause}'
        host = dict.fromkeys(hazard.companions, follows) | host
        host[hazard.node] = cause
    return Record(stale, host, tuple(moved), tuple(known))


def _checker(
    journal: Journal,
    spec: CompileSpec,
    request: CheckRequest,
    prepared: Prepared,
    stale: bool,
) -> Checker:
    """Make the `Checker` that compares the model of `spec` with the CPU, as `request` asks.

    `prepared` is the model with its rewrites. The CPU runs the model without them, so that the
    rewrites are checked too. `stale` says to ignore the shapes that the file declares.
    """
    graph = ModelGraph(prepared.proto, prepared.folder)
    if prepared.applied:  # so that a rewrite is checked too
        as_written = spec._replace(options=spec.options._replace(rewrite=False))
        prepared = prepared_for(as_written, stale, journal.folder)
    original = ReferenceModel(prepared.proto, prepared.folder)
    mends = bool(spec.options.fallback)
    return Checker(journal, spec.label, spec.target, request, graph, original, mends=mends)


def _nodes_to_move(
    graph: ModelGraph, faults: Sequence[Fault], host: Mapping[str, str], number: int
) -> dict[str, str]:
    """Choose the nodes of `graph` to move to the host because of the `faults` that a check found.

    Returns the reason for each node by its name. `host` has the nodes that are there already, which
    are left out. `number` counts the rounds of compiling and checking, from 0, and later rounds
    move more so that they come to an end. From round 2 on, a fault of the kind "differs" also moves
    every node that has the op type and attributes of one of its first four nodes. From round 8 on,
    any fault moves all nodes.
    """
    by_name, moving = {node.name: node for node in graph.nodes}, {}
    for culprit, nodes in faults:
        blamed = f'{culprit.op_type} "{culprit.node}", which' if culprit.node else "the rest:"
        others = [*by_name] if number >= _ALL_NODES_FROM_ROUND else []
        if number >= _SIMILAR_NODES_FROM_ROUND and culprit.kind == "differs":
            similar = (one for name in nodes[:4] for one in similar_nodes(graph, by_name[name]))
            others += [one.name for one in similar]
        for name in (*nodes, *others):
            is_culprit = users_name(name) == culprit.node
            if is_culprit or name not in moving:
                moving[name] = ("" if is_culprit else f"goes with {blamed} ") + culprit.cause
    return {name: reason for name, reason in moving.items() if name not in host}

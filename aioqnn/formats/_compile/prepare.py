"""From whatever a user gave to a context binary that is fit to load."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..._tasks.workers import offload
from ..._words import DOWNLOAD_AGAIN
from ...errors import InputError, ModelError
from .._model.checks import check_fits, check_sha256, describe, ends_in_zeros
from .._model.interface import named, native_interfaces
from .._model.model import Model, Stage, Stages, Target
from .._model.options import DEFAULTS, ModelOptions
from .._model.recognise import Format, recognise
from .._model.source import ModelSource, Source
from .turns import Later, in_turn

if TYPE_CHECKING:
    from .._onnx.epcontext import Wrapper
    from .build import Recipe

# The modules for ONNX, the cache and child processes are imported where they are needed, on the
# worker thread: `import aioqnn` and loading a context binary pay for none of them.

# A good binary is padded to a page, after data that may itself end in a few zeros.
_SUSPECT_ZEROS = 4096 + 128
_TRIAL_SECONDS = 300


async def prepare(
    source: ModelSource,
    target: Target,
    *,
    dims: Mapping[str, int] | None = None,
    sha256: str | None = None,
    options: ModelOptions = DEFAULTS,
    rebuild: bool = False,
) -> Model:
    """Check a model, compiling it if need be. ``rebuild`` discards what the cache has for it."""

    def work() -> Model | Later[Model]:
        given, stages, digest = Source.of(source), Stages(), None
        found = examine(given, target.soc_name)
        if sha256 is not None:
            with stages.timing("hash"):
                check_sha256(sha256, digest := given.sha256(), given)
        if dims and not (found.recipe and found.format == "ONNX"):
            raise InputError(
                f"dims is for ONNX models that are yet to be compiled, and the shapes of "
                f"{given.label} are fixed. Leave it out."
            )
        if found.recipe:
            from .build import compiled

            return compiled(found.recipe, target, dims, options, digest, rebuild, stages)
        vouched = digest is not None and found.binary.path == given.path
        return found.model(target.system_library, target, stages, vouched=vouched)

    return await in_turn(await offload(work))


class Found:
    """What a source turned out to be: a binary, in a wrapper or not, or a recipe for one."""

    def __init__(
        self,
        source: Source,
        format: Format,
        *,
        wrapper: "Wrapper | None" = None,
        recipe: "Recipe | None" = None,
    ) -> None:
        self.source, self.format, self.wrapper, self.recipe = source, format, wrapper, recipe
        self.binary = wrapper.binary if wrapper else source

    def model(
        self,
        system_library: str,
        target: Target | None,
        stages: Sequence[Stage] = (),
        *,
        vouched: bool = False,
    ) -> Model | Later[Model]:
        """Describe the binary, and check it against `target` if there is one."""
        label = self.binary.label
        if self.wrapper and self.binary.path == self.source.path:
            label = f"the binary in {label}"
        with self.binary.open() as view:
            soc = target.soc_name if target else None
            if self.wrapper and (kind := recognise(view, label, soc)) != "context binary":
                raise ModelError(
                    f"{self.source.label} should wrap a context binary, and {label} is of another "
                    f"format: {kind}. Load that file, or the original model."
                )
            suspect = not vouched and ends_in_zeros(view, _SUSPECT_ZEROS)

        def described() -> Model:
            if suspect:
                _try_first(self.binary, label, system_library, target)
            with self.binary.open() as view:
                info = describe(view, label, system_library)
            if target:
                check_fits(info, label, target)
            name, wrapper = self.source.name, self.wrapper
            graphs = [wrapper.interface(info)] if wrapper else native_interfaces(info, {})
            return Model(name, self.binary, info, named(graphs, name), stages=tuple(stages))

        return Later(self, described) if suspect else described()


def examine(source: Source, soc: str | None) -> Found:
    with source.open() as view:
        kind = recognise(view, source.label, soc)
        if kind == "context binary":
            return Found(source, kind)
        if kind != "ONNX":
            from .build import Recipe

            return Found(source, kind, recipe=Recipe(source, kind))
        from .._onnx.epcontext import contexts_in, unwrap
        from .._onnx.reader import reading

        with reading(view, source.label) as model:
            if contexts_in(model):
                return Found(source, kind, wrapper=unwrap(model, source, source.label))
            from .build import Recipe

            return Found(source, kind, recipe=Recipe.of_onnx(source, model))


def _try_first(binary: Source, label: str, system_library: str, target: Target | None) -> None:
    """A binary that looks damaged may crash QNN: let it crash a child instead."""
    from . import child, composer

    suspicion = f"{label} ends in a long run of zeros, as an unfinished download does"
    with child.scratch_folder() as scratch:
        arguments = binary.on_disk(scratch), label, system_library, target
        try:
            child.run(scratch, "load it", composer.try_binary, *arguments, timeout=_TRIAL_SECONDS)
        except ModelError as error:
            cause = str(error.args[0]).removesuffix(f" {DOWNLOAD_AGAIN}")
            message = f"{suspicion}, and {cause} {DOWNLOAD_AGAIN}"
            raise ModelError(message, code=error.code, log=error.log) from None
    warnings.warn(
        f"{suspicion}. It did not crash a trial process, but if it is damaged its results will be "
        "wrong. Pass sha256= to rule that out, or download it again.",
        RuntimeWarning,
        stacklevel=1,
    )

"""Loads a language model from Qualcomm AI Hub, which comes as a bundle of context binaries.

Such bundles are made for Genie, Qualcomm's own runtime for language models, which aioqnn does not
use.
"""

import dataclasses
import itertools
from contextlib import AsyncExitStack

from .._model.decoder import LOGITS
from .._runtime.native_context import NativeGraph
from .._tasks.workers import offload
from ..context import joined, native_graphs
from ..errors import InputError
from ..options import HtpOptions, Options, SpillFillGroup
from ._bundle import Bundle
from ._chains import Chain, chains_of
from ._decoder import Decoder, Step
from ._inputs import COS, EMBEDDINGS, StepInputs
from ._settings import LoadSettings

_groups = itertools.count(1)


async def load_bundle(bundle: Bundle, settings: LoadSettings, stack: AsyncExitStack) -> Decoder:
    """Load the context binaries of an AI Hub language model, and join their graphs into one model.

    `bundle` lists the binaries and has the model's configuration. `settings` has the backend to
    load on and the user's arguments, and a context length in it that is over the compiled one
    raises `InputError`. Closing `stack` frees the binaries.
    """
    backend, options = settings.backend, settings.options
    # The emulator refuses to let contexts share this buffer.
    if bundle.spill_fill > 0 and backend.info.name == "htp" and not backend.info.emulated:
        options = sharing_spill_fill(options, bundle.spill_fill)
    contexts = [await settings.load(path, stack, options=options) for path in bundle.binaries]
    graphs: list[NativeGraph] = [graph for one in contexts for graph in native_graphs(one)]
    chains = await offload(chains_of, str(bundle.folder), graphs)

    # A step needs room for its whole chunk, so only a chunk of one token reaches a context's end.
    longest = max(chain.length - chain.chunk_length + 1 for chain in chains)
    own = min(bundle.size, longest) if bundle.size > 0 else longest
    length = settings.context_length or own
    if length > longest:
        raise InputError(
            f"context_length is {length}, and {bundle.folder} was compiled for at most {longest}. "
            "Leave it out, or export the model for a longer context."
        )
    enough = min(
        chain.length for chain in chains if chain.length - chain.chunk_length + 1 >= length
    )
    chains = [chain for chain in chains if chain.length <= enough]
    without_logits = [chain.without_logits() for chain in chains]
    placed = [*(chain.placed for chain in chains), *filter(None, without_logits)]
    whole = await stack.enter_async_context(joined(contexts, placed))
    logits = whole.graph(chains[0].placed.model.name).outputs[LOGITS].shape[-1]
    vocab_size, stop_tokens = bundle.vocabulary(logits)
    steps = [
        Step(
            whole.graph(chain.placed.model.name),
            chain.chunk_length,
            chain.length - chain.chunk_length,
            await offload(_inputs, bundle, chain, vocab_size, own),
            early and whole.graph(early.model.name),
        )
        for chain, early in zip(chains, without_logits, strict=True)
    ]
    return Decoder(
        settings.name,
        steps,
        chains[0].kv_tensors,
        vocab_size,
        length,
        stop_tokens,
        settings.priority,
        bundle.performance if backend.info.name == "htp" else None,
    )


def sharing_spill_fill(options: Options | None, size: int) -> Options:
    """Return a copy of `options` with which the binaries that are loaded share scratch memory.

    That memory is the NPU's spill-fill buffer, of `size` bytes. None stands for the HTP's default
    options. Options that already name a buffer to share, or are for another backend than the HTP,
    are returned with no buffer added.
    """
    options = options or HtpOptions()
    if type(options) is Options:
        options = HtpOptions(**vars(options))
    if not isinstance(options, HtpOptions) or options.spill_fill:
        return options
    group = SpillFillGroup(f"aioqnn bundle {next(_groups)}", size)
    return dataclasses.replace(options, spill_fill=group)


def _inputs(bundle: Bundle, chain: Chain, vocab_size: int, context_length: int) -> StepInputs:
    """Create the object that makes each call's token, attention mask and RoPE inputs.

    It is for `chain`, the graphs of the AI Hub `bundle` that run as one forward pass. `vocab_size`
    is the number of tokens that the model knows. `context_length` is the most tokens that the
    bundle was built for, on which RoPE may depend. This blocks.
    """
    sizes = {kind: info.shape[-1] for info, kind in chain.kinds.items()}
    rope = bundle.rope(sizes[COS], context_length) if COS in sizes else None
    embed = bundle.embed(vocab_size, sizes[EMBEDDINGS]) if EMBEDDINGS in sizes else None
    return StepInputs(
        chain.kinds, chain.chunk_length, chain.length - chain.chunk_length, rope, embed
    )

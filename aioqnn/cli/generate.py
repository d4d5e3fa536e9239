"""``aioqnn generate``: prints a language model's answer to a prompt while it is generated."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import aioqnn
from aioqnn.cli import running, terminal
from aioqnn.cli.parameters import JsonOption, Loading, with_loading
from aioqnn.cli.telemetry import exporting
from aioqnn.generate._arguments import MOST_CONTEXT
from aioqnn.generate._folders import find_model
from aioqnn.generate._session import replying
from aioqnn.generate._settings import name_of
from aioqnn.generate._tokenizer import Tokenizer, check_text


@with_loading(without=("dim", "pad"))
def generate(
    folder: Annotated[
        Path,
        Argument(
            metavar="FOLDER", help="An AI Hub bundle for Genie, or an ONNX export with a cache."
        ),
    ],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to answer or continue.")],
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to write.")] = 256,
    temperature: Annotated[
        float | None, Option(min=0, help="0 always takes the likeliest token.")
    ] = None,
    top_k: Annotated[
        int | None, Option(min=1, help="Sample from this many likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        Option(help="Sample from the likeliest tokens that add up to this probability."),
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes the sampling repeatable.")] = None,
    context_length: Annotated[
        int | None, Option(min=1, help="The most tokens in prompt and answer together.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Leave out the folder's chat template.")] = False,
    *,
    loading: Loading,
    as_json: JsonOption = False,
) -> None:
    """Stream a language model's answer to a prompt.

    The sampling options default to the settings in the model's folder.
    """
    aioqnn.Sampler(temperature or 0, top_k=top_k, top_p=top_p, seed=seed)  # checks them
    options = loading.arguments()
    del options["dims"], options["pad"]
    if not check_text(prompt, "PROMPT"):
        raise aioqnn.InputError("PROMPT is empty. Give some text, in quotes.")
    # The prompt is made first, so that a folder which cannot make one is never compiled.
    tokenizer = Tokenizer(name_of(folder), find_model(folder).text)
    if raw:
        ids = tokenizer.encode_text(prompt, MOST_CONTEXT)
    else:
        ids = tokenizer.encode_chat([{"role": "user", "content": prompt}], MOST_CONTEXT)
    sampling = tokenizer.sampling.changed(
        temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )

    async def work() -> dict[str, Any]:
        async with running.open_backend(loading) as backend:
            with terminal.progress(f"Loading {folder.name}") as step:
                model = await aioqnn.open_generator(
                    folder, backend=backend, context_length=context_length, progress=step, **options
                )
            tokenizer.fitting(ids, model.context_length)
            start, arrivals = time.perf_counter(), []
            async with replying(model.session(), tokenizer, ids, max_tokens, sampling) as reply:
                async for text in reply:
                    arrivals.append((reply.completion_tokens, time.perf_counter() - start))
                    if not as_json:
                        terminal.write(text)
        count = reply.completion_tokens
        (early, first), (late, last) = (arrivals[0], arrivals[-1]) if arrivals else [(0, 0.0)] * 2
        return {
            "text": reply.text,
            "prompt_tokens": len(ids),
            "tokens": count,
            "ended_by": "stop"
            if reply.finish_reason == "stop"
            else "max_tokens"
            if count == max_tokens
            else "context",
            "first_token_seconds": first if arrivals else None,
            "tokens_per_second": (late - early) / (last - first) if late > early else None,
        }

    with exporting():
        report = running.run(work())
        if as_json:
            terminal.print_json(report)
        else:
            terminal.write("\n")
            terminal.note("generated", _summary(report), "green")


def _summary(report: dict[str, Any]) -> str:
    facts = [f"{report['tokens']} tokens after a prompt of {report['prompt_tokens']}"]
    if report["first_token_seconds"] is not None:
        facts.append(f"the first in {report['first_token_seconds']:.2f} s")
    if report["tokens_per_second"] is not None:
        facts.append(f"then {report['tokens_per_second']:.3g} tokens a second")
    endings = {
        "stop": "",
        "max_tokens": " It reached --max-tokens.",
        "context": " The context is full.",
    }
    return f"{', '.join(facts)}.{endings[report['ended_by']]}"

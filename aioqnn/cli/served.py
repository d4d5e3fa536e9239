"""Parsing the command line of ``aioqnn serve`` into its models, each with its own options."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import get_args

from aioqnn import InputError, Priority
from aioqnn._words import quoted
from aioqnn.cli.parameters import Loading
from aioqnn.cli.served_tasks import TASKS, Wanted, recognise
from aioqnn.embed._pooling import POOLINGS

_CHOICES: dict[str, Collection[str]] = {
    "priority": get_args(Priority),
    "fallback": ("cpu", "none"),
    "task": TASKS,
    "pooling": POOLINGS,
}


def wanted_models(
    models: Sequence[str], loading: Loading, options: Mapping[str, Sequence[str] | None]
) -> list[Wanted]:
    """Work out each model that ``aioqnn serve`` is to serve, with the options that apply to it.

    Each of `models` is ``PATH`` or ``NAME=PATH``. `loading` holds the options that all models
    share. `options` maps the name of each option that can differ between models, such as
    "priority", to the values that were typed. Such a value is for all models, unless it starts with
    ``NAME:``. It is then for that model, and takes precedence.
    """
    paths = _paths(models, [*(options.get("task") or ()), *(options.get("pooling") or ())])
    typed: dict[str | None, dict[str, list[str]]] = {
        owner: defaultdict(list) for owner in (None, *paths)
    }
    for option, values in options.items():
        for value in values or ():
            prefix, colon, rest = value.partition(":")
            owner, value = (prefix, rest) if colon and prefix in paths else (None, value)
            if value not in _CHOICES.get(option, [value]):
                raise InputError(
                    f'--{option} got "{value}". Give {quoted(_CHOICES[option])}, alone or after '
                    f"a model's name and a colon. The models are {quoted(paths)}."
                )
            typed[owner][option].append(value)
    return [_wanted(name, path, loading, typed[None], typed[name]) for name, path in paths.items()]


def _paths(models: Sequence[str], kinds: Sequence[str]) -> dict[str, Path]:
    """Map the name under which each of `models` is served to its path.

    Each is ``NAME=PATH``, or a ``PATH`` that is named after its stem. A folder that holds a
    language, embedding or speech model keeps its whole name, even with a dot in it. So does any
    folder to which one of `kinds`, the typed values of --task and --pooling, applies. A name that
    is used twice, or cannot be in a route, raises InputError.
    """
    paths: dict[str, Path] = {}
    for model in models:
        named = None if Path(model).exists() else re.fullmatch(r"([^=/\\]+)=(.+)", model)
        name, path = (named[1], Path(named[2])) if named else (Path(model).stem, Path(model))
        is_told = any(kind.rpartition(":")[0] in ("", path.name) for kind in kinds)
        if not named and name != path.name and recognise(path, is_told) != "infer":
            name = path.name  # a folder such as Qwen2.5-0.5B has no suffix to drop
        if name in paths:
            raise InputError(f'two models are named "{name}". Name one, as in other={path}')
        # /v2/models/stats is a route, and a colon separates a name from an option's value.
        if name in ("", ".", "..", "stats") or ":" in name or not name.isprintable():
            raise InputError(f'a model cannot be served as "{name}". Name it, as in model={path}')
        paths[name] = path
    return paths


def _wanted(
    name: str, path: Path, loading: Loading, shared: dict[str, list[str]], own: dict[str, list[str]]
) -> Wanted:
    """Work out the task and the options for serving the model at `path` as `name`.

    The task is the kind of model, such as "generate" or "embed". Without --task, a model with a
    --pooling of its own is "embed", and any other is recognised from its files. `shared` has the
    values that were typed for all models, by option, and `own` has those for this model, which take
    precedence. The two are merged by name for --dim and --pad. `loading` holds the options that
    cannot differ between models.
    """

    def last(option: str) -> str | None:
        return next(reversed(shared[option] + own[option]), None)

    arguments, particular = (
        loading._replace(dim=typed["dim"], pad=typed["pad"]).arguments() for typed in (shared, own)
    )
    for key in ("dims", "pad"):
        arguments[key] = (arguments[key] or {}) | (particular[key] or {}) or None
    arguments["priority"] = last("priority") or "normal"
    arguments["fallback"] = None if last("fallback") == "none" else "cpu"
    length, pooling = last("context-length"), last("pooling")
    if length is not None and not re.fullmatch("[0-9]{1,9}", length):
        raise InputError(
            f'--context-length got "{length}". Give a number of tokens, alone or after a model\'s '
            "name and a colon."
        )
    task = last("task") or ("embed" if own["pooling"] else recognise(path, bool(pooling)))
    return Wanted(
        name,
        path,
        task,
        arguments,
        last("graph"),
        pooling,
        bool(own["pooling"]),
        int(length or 0) or None,
    )

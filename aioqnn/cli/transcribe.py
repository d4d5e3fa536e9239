"""``aioqnn transcribe``: turns recordings into text, JSON or subtitles, with Whisper."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from typer import Argument, Option

import aioqnn
from aioqnn._atomic import replacing
from aioqnn.cli import running, terminal
from aioqnn.cli.output_files import check_destination
from aioqnn.cli.parameters import JsonOption, Loading, with_loading
from aioqnn.cli.remedies import in_command_terms
from aioqnn.cli.telemetry import exporting
from aioqnn.errors import InputError

if TYPE_CHECKING:
    from aioqnn.transcribe import Transcriber, Transcript

_SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
_FORMATS = {suffix: name for name, suffix in _SUFFIXES.items()}


@with_loading(without=("dim", "pad"))
def transcribe(
    folder: Annotated[
        Path,
        Argument(
            metavar="FOLDER",
            help="Whisper, as optimum exports it with a cache or as AI Hub compiles it.",
        ),
    ],
    audio: Annotated[list[Path], Argument(metavar="AUDIO...", help="The recordings.")],
    language: Annotated[
        str | None, Option(help="A code such as en. By default it is detected.")
    ] = None,
    prompt: Annotated[str, Option(help="Text whose names and spelling to follow.")] = "",
    form: Annotated[
        Literal["text", "json", "srt", "vtt"] | None,
        Option("--format", "-f", help="By default text, or what the name of --output says."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A file for one recording, or a folder for a file each."),
    ] = None,
    *,
    loading: Loading,
    as_json: JsonOption = False,
) -> None:
    """Transcribe recordings with a Whisper model."""
    audio, output = [one.expanduser() for one in audio], output and output.expanduser()
    for path in audio:  # before the model takes its time to load
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    chosen = _format_of(form, as_json, output)
    destinations = _destinations(audio, output, chosen)
    options = loading.arguments()
    del options["dims"], options["pad"]

    async def work() -> int:
        failed = 0
        async with running.open_backend(loading) as backend:
            with terminal.progress(f"Loading {folder.name}") as step:
                whisper = await aioqnn.open_transcriber(
                    folder, backend=backend, progress=step, **options
                )
            # An unknown language is refused once, and not for each recording.
            await whisper.transcribe(np.zeros(0, np.float32), language=language)
            for path, destination in zip(audio, destinations, strict=True):
                try:
                    transcript = await _with_progress(whisper, path, language, prompt)
                except InputError as error:
                    if len(audio) == 1:
                        raise
                    terminal.note("error", in_command_terms(str(error)), "red")
                    failed += 1
                else:
                    _write(transcript, chosen, path, destination, is_alone=len(audio) == 1)
        return failed

    with exporting():
        if failed := running.run(work()):
            raise InputError(f"{failed} of the {len(audio)} recordings could not be read.")


def _format_of(form: str | None, as_json: bool, output: Path | None) -> str:
    named = output and not output.is_dir() and _FORMATS.get(output.suffix.lower())
    asked = {one for one in (form, as_json and "json", named) if isinstance(one, str)}
    if len(asked) > 1:
        raise InputError(
            f"--format, --json and --output ask for {' and '.join(sorted(asked))}. Choose one."
        )
    return asked.pop() if asked else "text"


def _destinations(audio: list[Path], output: Path | None, form: str) -> list[Path | None]:
    """The file to write for each recording in `audio`, or None for each if they are to be printed.

    `output` is the value of --output: a file, a folder or None. `form` is the format, such as
    "srt", which decides the files' suffix. The files' folder is created. Raises InputError if two
    recordings would share a file, or if several subtitles would be printed together.
    """
    suffix = _SUFFIXES[form]
    if output is None:
        if len(audio) > 1 and form in ("srt", "vtt"):
            raise InputError("each recording needs its own subtitles. Give --output a folder.")
        return [None] * len(audio)
    is_file = output.suffix.lower() == suffix and not output.is_dir()
    paths = [output if is_file else output / f"{one.stem}{suffix}" for one in audio]
    if len({str(path).lower() for path in paths}) < len(paths):
        raise InputError(
            f"several recordings would be written to one file. Give --output a folder, and "
            f"recordings whose names differ before the suffix, which becomes {suffix}."
        )
    for path, recording in zip(paths, audio, strict=True):
        check_destination(path, "--output", [suffix], [recording])
    return [*paths]


async def _with_progress(
    whisper: "Transcriber", path: Path, language: str | None, prompt: str
) -> "Transcript":
    with terminal.progress(f"Reading {path.name}") as step:

        def progress(done: float, length: float) -> None:
            step(f"{path.name}: {_clock(done)} of {_clock(length)}")

        return await whisper.transcribe(path, language=language, prompt=prompt, progress=progress)


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(math.ceil(seconds), 60))


def _write(
    transcript: "Transcript", form: str, source: Path, destination: Path | None, *, is_alone: bool
) -> None:
    def as_json() -> str:
        """The transcript as one line of JSON, so that several recordings make JSON Lines."""
        return json.dumps({"file": str(source), **transcript.to_dict()}) + "\n"

    def as_text() -> str:
        return "".join(f"{segment.text.strip()}\n" for segment in transcript.segments)

    writers: dict[str, Callable[[], str]] = {"text": as_text, "json": as_json}
    text = (writers | {"srt": transcript.to_srt, "vtt": transcript.to_vtt})[form]()
    if destination is not None:
        with replacing(destination) as file:
            file.write(text.encode())
        terminal.note("wrote", destination, "green")
        return
    if form == "text" and not is_alone:
        terminal.say(f"==> {source} <==")
    terminal.write(text)

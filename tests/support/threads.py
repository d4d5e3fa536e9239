"""Control of aioqnn's worker threads, for tests that count or refuse threads."""

from aioqnn._tasks import threads


def end_idle():
    """Have the idle threads end now, rather than a second later."""
    for asleep in list(threads._idle):
        if (inbox := threads._idle.pop(asleep, None)) is not None:
            inbox["next"] = None
            asleep.release()

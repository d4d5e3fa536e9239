"""Events written by hand, in the shape that HTP gives them."""

from aioqnn._qnn.events import RawEvent
from aioqnn.profile import Profile
from aioqnn.profile._profile import profile_of_call, profile_of_rows
from aioqnn.profile._reports import files

US, BYTES, CYCLES, COUNT, OBJECT, NONE = range(1, 7)
NAMES = {
    "/stem/Conv_2": ("/stem/Conv", "Conv"),
    "/body/0/Conv_token_3": ("/body/0/Conv", "Conv"),
    "/body/0/Relu": ("/body/0/Relu", "Relu"),
}
CYCLES_BY_NODE = {"/stem/Conv_2": 600, "/body/0/Conv_token_3": 300, "/body/0/Relu": 0, "x:0": 100}
HOSTILE = '=cmd|"<img src=x onerror=alert(1)>"</script>\x1b[2J[bold]$x$\n\u202e'


def event(name, kind, unit, value, depth=0, timestamp=0, **more):
    return RawEvent(depth, kind, unit, value, timestamp, name, **more)


def htp_events(cycles=CYCLES_BY_NODE, busy=2000, accelerator=2500, whole=3000):
    return [
        event("Number of HVX threads used", 8001, COUNT, 4),
        event("Time for HVX + HMX power on and acquire", 3011, US, 90_000),
        event("Accelerator (execute) time (cycles)", 3003, CYCLES, sum(cycles.values())),
        *(
            event(f"{node}:OpId_{number} (cycles)", 404, CYCLES, count, depth=1)
            for number, (node, count) in enumerate(cycles.items())
        ),
        event("Accelerator (execute) time", 3004, US, accelerator),
        event("Accelerator (execute excluding wait) time", 3012, US, busy),
        event("QNN (execute) time", 400, US, whole),
    ]


def profile_of(rows, *, backend="htp", ops=NAMES, model="net"):
    return profile_of_call(
        lambda *_: rows,
        model=model,
        graph="main",
        backend=backend,
        soc="soc",
        emulated=True,
        ops=ops,
    )


def parsed(content, name=""):
    """What `Profile.load` gives for a file of these bytes."""
    parts = [profile_of_rows(call) for call in files.parse(content, name)]
    return parts[0] if len(parts) == 1 else Profile.aggregate(parts)


def runs_of(*cycles):
    return Profile.aggregate(profile_of(htp_events(each)) for each in cycles)

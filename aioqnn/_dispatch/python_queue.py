"""Which job runs next, for the Python core. c/queue.c has the same rules."""

import collections
from collections.abc import Iterator, Sequence
from time import perf_counter_ns
from typing import Any

from .._qnn.abi import CData
from .._qnn.status import FATAL, RESTARTED
from .core import DROPPED, PATIENCE, RANKS, STALE, Plan, Result

NEW, QUEUED, CALLING, AWAITING, RETURNED, DONE = range(6)  # as aq_state in c/core.h


class Job:
    state = NEW
    seat = -1
    status = picked = started = finished = 0
    cancelled = triggered = notified = False
    events: Any = ()
    rest: Sequence["Job"] = ()  # of a chain: the links to come, whose plans it takes on in turn
    passed: tuple[Result, ...] = ()
    tensors: CData
    data: list[CData]

    def __init__(
        self,
        plan: Plan,
        number: int,
        ticket: int,
        rank: int,
        deadline: int,
        profile: int,
        mode: tuple[bool, int],
    ) -> None:
        self.plan, self.ticket, self.rank, self.deadline = plan, ticket, rank, deadline
        self.number, self.profile = number, profile
        self.asynchronous, self.signal = mode
        self.gate: Gate = plan.gate


class Line:
    def __init__(self) -> None:
        self.jobs: collections.OrderedDict[int, Job] = collections.OrderedDict()
        self.passed = 0  # higher jobs that have gone ahead of the first one here


class Gate:
    def __init__(self) -> None:
        self.lines = [Line() for _ in range(RANKS)]
        self.queued = self.running = self.holds = 0
        self.calling = False


class Queue:
    """Used under the Python core's lock."""

    def __init__(self, seats: int, lanes: int, limit: int) -> None:
        self._lanes, self._limit = lanes, limit
        self._gates: dict[Gate, None] = {}  # those with queued jobs
        self._busy_until = 0
        self.seats = range(seats)
        self.running: dict[int, Job] = {}  # by seat
        self.chains: set[Job] = set()  # that have begun: no job of a lower rank starts
        self.pinned: set[int] = set()
        self.done: dict[int, Result] = {}  # by number, oldest first
        self.queued = self.holds = self.epoch = self.busy = 0

    def add(self, job: Job) -> None:
        jobs = job.gate.lines[job.rank].jobs
        later = []  # a call that is submitted again keeps its ticket, and with it its place
        for ticket in reversed(jobs):
            if ticket < job.ticket:
                break
            later.append(ticket)
        jobs[job.ticket] = job
        for ticket in reversed(later):
            jobs.move_to_end(ticket)
        job.state = QUEUED
        job.gate.queued += 1
        self.queued += 1
        self._gates[job.gate] = None

    def remove(self, job: Job) -> None:
        line = job.gate.lines[job.rank]
        del line.jobs[job.ticket]
        if not line.jobs:
            line.passed = 0
        job.gate.queued -= 1
        self.queued -= 1
        if not job.gate.queued:
            del self._gates[job.gate]

    def _open_lines(self) -> Iterator[tuple[int, Line]]:
        for gate in self._gates:
            if not gate.calling and not gate.holds:
                for rank, line in enumerate(gate.lines):
                    if line.jobs:
                        yield rank, line

    def _free_seat(self) -> int | None:
        for seat in self.seats:
            if seat not in self.running and seat not in self.pinned:
                return seat
        return None

    def choose(self) -> Job | None:
        """The job that could start now, if any."""
        running = len(self.running)
        if self.holds or running >= self._limit or self._free_seat() is None:
            return None
        lowest = max(job.rank for job in self.chains) if self.chains else 0
        overdue = lowest and any(  # chains that overlap would never let it in
            rank < lowest and line.passed >= PATIENCE for rank, line in self._open_lines()
        )
        if running >= self._lanes:  # the extra lane is for a job that outranks all others
            lowest = max(lowest, *(job.rank + 1 for job in self.running.values()))
        best, best_claim = None, (-1, 0)
        for rank, line in self._open_lines():
            job = next(iter(line.jobs.values()))
            claim = RANKS if line.passed >= PATIENCE else rank, -job.ticket
            if rank >= lowest and claim > best_claim and (job.passed or not (overdue and job.rest)):
                best, best_claim = job, claim
        return best

    def start(self) -> Job | None:
        """Take the next job out and seat it, dropping those that are past their deadline."""
        while self.queued and (job := self.choose()) is not None:
            self.remove(job)
            job.picked = perf_counter_ns()
            if not job.deadline or job.picked < job.deadline:
                break
            self.complete(job, DROPPED)
        else:
            return None
        if not job.passed:  # a chain passes others once
            for rank, line in self._open_lines() if self.queued else ():
                line.passed += rank < job.rank
            job.gate.lines[job.rank].passed = 0
            if job.rest:
                self.chains.add(job)
        job.gate.calling = True
        job.gate.running += 1
        seat = self._free_seat()
        assert seat is not None
        job.state, job.seat = CALLING, seat
        self.running[seat] = job
        return job

    def complete(self, job: Job, status: int) -> None:
        self.chains.discard(job)
        self.done[job.number] = job.number, status, job.started, job.finished, job.events
        job.state = DONE

    def drop(self, job: Job) -> None:
        """Keep a job from starting. This also mends an `add` or a `drop` of it that broke off."""
        self.chains.discard(job)
        if job.state not in (NEW, QUEUED):
            return
        gate, line = job.gate, job.gate.lines[job.rank]
        line.jobs.pop(job.ticket, None)
        if not line.jobs:
            line.passed = 0
        gate.queued = sum(len(each.jobs) for each in gate.lines)
        if not gate.queued:
            self._gates.pop(gate, None)
        self.queued = sum(each.queued for each in self._gates)
        self.complete(job, DROPPED)

    def finish(self, job: Job) -> None:
        """A job that ran gives up its seat."""
        del self.running[job.seat]
        job.gate.running -= 1
        since = min([job.started, *(other.picked for other in self.running.values())])
        self.busy += max(job.finished - max(since, self._busy_until), 0)
        self._busy_until = max(self._busy_until, job.finished)
        if job.rest and not job.status:
            self._go_on(job)
        else:
            self.complete(job, job.status)
        if job.status in (RESTARTED, FATAL):
            self.end_epoch(job.plan.epoch)

    def _go_on(self, job: Job) -> None:
        """Queue a chain's next link, ahead of every job of its rank that has not begun."""
        if not job.passed:
            job.ticket -= 2**63
        job.passed += ((job.number, 0, job.started, job.finished, job.events),)
        link, *job.rest = job.rest
        job.plan, job.gate, job.tensors, job.data = link.plan, link.gate, link.tensors, link.data
        job.started, job.finished, job.events, job.notified = 0, 0, (), False
        if job.cancelled:
            self.complete(job, DROPPED)
        elif job.plan.epoch != self.epoch:
            self.complete(job, STALE)
        else:
            self.add(job)

    def end_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            return
        self.epoch += 1
        lines = [line for gate in self._gates for line in gate.lines]
        for job in [job for line in lines for job in line.jobs.values()]:
            self.remove(job)
            self.complete(job, STALE)

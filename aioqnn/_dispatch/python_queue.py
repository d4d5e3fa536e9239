"""Which job runs next, for the Python core. c/queue.c has the same rules."""

import collections
from collections.abc import Iterator, Sequence
from time import perf_counter_ns
from typing import Any

from .._qnn.abi import CData
from .._qnn.status import FATAL, RESTARTED
from .core import DROPPED, PRIORITIES, STALE, STARVATION_LIMIT, Plan, Result

NEW, QUEUED, CALLING, AWAITING, RETURNED, DONE = range(6)  # as aq_state in c/core.h


class Job:
    state = NEW
    slot = -1
    status = picked = started = finished = 0
    cancelled = withdrawn = triggered = notified = False
    events: Any = ()
    rest: Sequence["Job"] = ()  # a chain's links that have yet to run
    passed: tuple[Result, ...] = ()
    tensors: CData
    data: list[CData]

    def __init__(
        self,
        plan: Plan,
        number: int,
        ticket: int,
        priority: int,
        deadline: int,
        profile: int,
        mode: tuple[bool, int],
    ) -> None:
        self.plan, self.ticket, self.priority, self.deadline = plan, ticket, priority, deadline
        self.number, self.profile = number, profile
        self.asynchronous, self.signal = mode
        self.context: ContextQueue = plan.context_queue


class Fifo:
    def __init__(self) -> None:
        self.jobs: collections.OrderedDict[int, Job] = collections.OrderedDict()
        self.overtaken = 0  # how many jobs of higher priority have started ahead of the first


class ContextQueue:
    def __init__(self) -> None:
        self.fifos = [Fifo() for _ in range(PRIORITIES)]
        self.queued = self.running = self.holds = 0
        self.calling = False


class Queue:
    """The Python core's queued, running and finished jobs. Use it only under that core's lock.

    Normally up to `lanes` jobs run at once. Past that, and up to `limit`, a job starts only if its
    priority is higher than that of every running job. `slots` is the number of slots, of which each
    running job takes one.
    """

    def __init__(self, slots: int, lanes: int, limit: int) -> None:
        self._lanes, self._limit = lanes, limit
        self._contexts: dict[ContextQueue, None] = {}  # those with queued jobs
        self._busy_until = 0
        self.slots = range(slots)
        self.running: dict[int, Job] = {}  # by slot
        self.chains: set[Job] = set()  # under way: no job of a lower priority starts meanwhile
        self.pinned: set[int] = set()
        self.done: dict[int, Result] = {}  # by number, oldest first
        self.queued = self.holds = self.epoch = self.busy = 0

    def add(self, job: Job) -> None:
        jobs = job.context.fifos[job.priority].jobs
        later = []  # a call that is submitted again keeps its ticket, and with it its place
        for ticket in reversed(jobs):
            if ticket < job.ticket:
                break
            later.append(ticket)
        jobs[job.ticket] = job
        for ticket in reversed(later):
            jobs.move_to_end(ticket)
        job.state = QUEUED
        job.context.queued += 1
        self.queued += 1
        self._contexts[job.context] = None

    def remove(self, job: Job) -> None:
        fifo = job.context.fifos[job.priority]
        del fifo.jobs[job.ticket]
        if not fifo.jobs:
            fifo.overtaken = 0
        job.context.queued -= 1
        self.queued -= 1
        if not job.context.queued:
            del self._contexts[job.context]

    def _open_fifos(self) -> Iterator[tuple[int, Fifo]]:
        for context in self._contexts:
            if not context.calling and not context.holds:
                for priority, fifo in enumerate(context.fifos):
                    if fifo.jobs:
                        yield priority, fifo

    def _free_slot(self) -> int | None:
        for slot in self.slots:
            if slot not in self.running and slot not in self.pinned:
                return slot
        return None

    def choose(self) -> Job | None:
        """The queued job that should start next, or None if none can start now. It stays queued.

        That is the oldest of the highest priority, unless a lower priority has been overtaken too
        often. A context that is paused, or is inside a QNN call, is passed over.
        """
        running = len(self.running)
        if self.holds or running >= self._limit or self._free_slot() is None:
            return None
        lowest = max(job.priority for job in self.chains) if self.chains else 0
        overdue = lowest and any(  # if a lower job starves, no new chain may begin
            priority < lowest and fifo.overtaken >= STARVATION_LIMIT
            for priority, fifo in self._open_fifos()
        )
        if running >= self._lanes:  # the extra lane is for a job that outranks all others
            lowest = max(lowest, *(job.priority + 1 for job in self.running.values()))
        best, best_claim = None, (-1, 0)
        for priority, fifo in self._open_fifos():
            job = next(iter(fifo.jobs.values()))
            claim = PRIORITIES if fifo.overtaken >= STARVATION_LIMIT else priority, -job.ticket
            if (
                priority >= lowest
                and claim > best_claim
                and (job.passed or not (overdue and job.rest))
            ):
                best, best_claim = job, claim
        return best

    def start(self) -> Job | None:
        """Take the next job out of the queue and give it a slot. None if none can start now.

        Jobs that are past their deadline are dropped on the way.
        """
        while self.queued and (job := self.choose()) is not None:
            self.remove(job)
            job.picked = perf_counter_ns()
            if not job.deadline or job.picked < job.deadline:
                break
            self.complete(job, DROPPED)
        else:
            return None
        if not job.passed:  # a whole chain counts as overtaking the others once
            for priority, fifo in self._open_fifos() if self.queued else ():
                fifo.overtaken += priority < job.priority
            job.context.fifos[job.priority].overtaken = 0
            if job.rest:
                self.chains.add(job)
        job.context.calling = True
        job.context.running += 1
        slot = self._free_slot()
        assert slot is not None
        job.state, job.slot = CALLING, slot
        self.running[slot] = job
        return job

    def complete(self, job: Job, status: int) -> None:
        self.chains.discard(job)
        self.done[job.number] = job.number, status, job.started, job.finished, job.events
        job.state = DONE

    def drop(self, job: Job) -> None:
        """Take a job out of the queue if it has not started, and give it the status `DROPPED`.

        It also repairs the queue's counts, in case Ctrl-C interrupted the adding or dropping of
        this job.
        """
        self.chains.discard(job)
        if job.state not in (NEW, QUEUED):
            return
        context, fifo = job.context, job.context.fifos[job.priority]
        fifo.jobs.pop(job.ticket, None)
        if not fifo.jobs:
            fifo.overtaken = 0
        context.queued = sum(len(each.jobs) for each in context.fifos)
        if not context.queued:
            self._contexts.pop(context, None)
        self.queued = sum(each.queued for each in self._contexts)
        self.complete(job, DROPPED)

    def withdraw(self, job: Job) -> None:
        if job.state == QUEUED and not job.passed and self.choose() is not job:
            fifo = job.context.fifos[job.priority]
            overtaken = fifo.overtaken
            self.drop(job)
            fifo.overtaken, job.withdrawn = overtaken, True

    def finish(self, job: Job) -> None:
        """Free the slot of a job that has run, and add its time to the device's total.

        The job's result is then ready, unless it is a chain with more graphs to run, which is
        queued again. If its status says that the NPU has restarted, every queued job ends as
        `STALE`.
        """
        del self.running[job.slot]
        job.context.running -= 1
        since = min([job.started, *(other.picked for other in self.running.values())])
        self.busy += max(job.finished - max(since, self._busy_until), 0)
        self._busy_until = max(self._busy_until, job.finished)
        if job.rest and not job.status:
            self._queue_next_link(job)
        else:
            self.complete(job, job.status)
        if job.status in (RESTARTED, FATAL):
            self.end_epoch(job.plan.epoch)

    def _queue_next_link(self, job: Job) -> None:
        """Queue a chain for its next graph, ahead of the unstarted jobs of its priority."""
        if not job.passed:
            job.ticket -= 2**63
        job.passed += ((job.number, 0, job.started, job.finished, job.events),)
        link, *job.rest = job.rest
        job.plan, job.context, job.tensors, job.data = (
            link.plan,
            link.context,
            link.tensors,
            link.data,
        )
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
        fifos = [fifo for context in self._contexts for fifo in context.fifos]
        for job in [job for fifo in fifos for job in fifo.jobs.values()]:
            self.remove(job)
            self.complete(job, STALE)

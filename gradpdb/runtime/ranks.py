"""Several processes of one job share a terminal and a fate: who speaks, who prompts, who waits.

They talk through a key-value store that a backend lends, never through a collective: a rank that
has not noticed the failure may be blocked in one.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from .. import explain
from ..model import Failure, Finding, Framework, Membership
from ..model.findings.context import OnAnotherRank, StoppedByRank
from . import backends
from .faults import contained, say_once

#: Seconds. A listener looks for news this often, and leaves its main thread this long to notice.
_LISTEN, _GRACE = 0.5, 1.5
#: How long to wait for a rank that has given no sign, and for one that is at work on its report.
_FOR_SILENT, _FOR_BUSY = 15.0, 300.0
_PROMPT = "prompt"


class Job:
    """This process as one of several. A store that has gone answers as an empty one would."""

    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self.rank, self.size, self.launched = membership.rank, membership.size, membership.launched
        self.lost = False

    @cached_property
    def _store(self) -> Any:
        return self.membership.connect()

    def _ask(self, method: str, *args: Any) -> Any:
        if not self.lost:
            try:
                return getattr(self._store, method)(*args)
            except (RuntimeError, OSError):
                self.lost = True
                say_once(f"rank {self.rank} cannot reach the job's store, and reports on its own.")
        return None

    def swap(self, key: str, old: str, new: str) -> str:
        """Set a key if it holds `old`, as a missing one holds "". Returns what it holds then."""
        value = self._ask("compare_set", key, old, new)
        return new if value is None else str(value.decode())

    def read(self, key: str) -> str:
        return self.swap(key, "", "")

    def write(self, key: str, value: str) -> None:
        self._ask("set", key, value)

    def append(self, key: str, value: str) -> None:
        self._ask("append", key, value)

    def count(self, key: str, step: int = 0) -> int:
        return int(self._ask("add", key, step) or 0)

    def wait(self, condition: Callable[[], object], seconds: float = float("inf")) -> bool:
        start = time.monotonic()
        while not condition():
            waited = time.monotonic() - start
            if self.lost or waited > seconds:
                return False
            time.sleep(min(0.25, 0.01 + waited / 10))
        return True


#: Held while this rank is stopped.
_stopped = threading.RLock()
#: The last meeting that this rank came to, and when it last found a failure of its own.
_attended, _failed_at = -1, float("-inf")
#: The failure of another rank that the listener has reported here.
_told: Finding | None = None
_handlers: list[Callable[[Failure], None]] = []
_listener: "_Listener | None" = None
_joined: Job | None = None
_latest: Job | None = None


def current_job() -> Job | None:
    """The job that a backend which is recording knows this process to be part of."""
    global _latest
    with contained("looking for other ranks"):
        for backend in backends.installed():
            if (membership := backend.membership()) is not None:
                if _latest is None or _latest.membership is not membership:
                    _latest = Job(membership)
                return _latest
    return None


def own_file(name: str, spawned_as: int | None = None) -> str:
    """`report.rank1.json` for `report.json`, in one of several ranks."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if (job := current_job()) is not None:
        rank = str(job.rank)
    elif spawned_as is not None:
        rank = str(spawned_as)
    elif not (rank.isdecimal() and size.isdecimal() and int(size) > 1):
        return name
    if os.path.exists(name) and not os.path.isfile(name):  # a device or a pipe
        return name
    stem, suffix = os.path.splitext(name)
    return f"{stem}.rank{rank}{suffix}"


def news_of(finding: Finding, rank: int, **more: Any) -> str:
    """What other ranks are told of a failure. They quote its words, and read only its fields."""
    news = {"rank": rank, "framework": finding.framework, "kind": finding.kind}
    summary = explain.summary(replace(finding, rank=None))
    cause = explain.first_sentence(finding) or summary
    return json.dumps({**news, "summary": summary, "cause": cause, **more})


def stopped_by(news: dict[str, Any]) -> Finding:
    """The finding of a rank that has seen nothing itself."""
    return Finding(
        framework=Framework(*news["framework"]),
        kind=news["kind"],
        symptom=StoppedByRank(quote=news["summary"]),
        events=(OnAnotherRank(op="rank", rank=news["rank"], quote=news["cause"]),),
        born_on=news["rank"],
    )


def stop_elsewhere() -> Finding | None:
    """The failure at which another rank has stopped, for a collective that broke over it."""
    with _stopped:
        if _told is not None:
            return _told
    job = current_job()
    news = json.loads(job.read("notice") or "{}") if job else {}
    return stopped_by(news) if job and news and news["rank"] != job.rank else None


def is_told(failure: Failure | None) -> bool:
    return failure is not None and _told is not None and failure.finding is _told


def expect_failure() -> None:
    """This rank is about to report for itself, so its listener need not."""
    global _failed_at
    _failed_at = time.monotonic()


def checkpoint(job: Job) -> None:
    """At each backward call: stand still while another rank is stopped. No store is asked."""
    global _listener, _joined
    if _handlers and job.launched and _listener is None:
        if _joined is None:
            _joined = job
            job.count("joined", 1)
        _listener = _Listener(job)
    with _stopped:
        pass


def listen(undo: ExitStack, handler: Callable[[Failure], None]) -> None:
    """Until `undo` closes, hand over another rank's failure if this rank misses it."""
    _handlers.append(handler)

    @undo.callback
    def leave() -> None:
        global _listener
        _handlers.remove(handler)
        if not _handlers and _listener is not None:
            listener, _listener = _listener, None
            listener.close()


class _Listener(threading.Thread):
    """Speaks for a rank whose main thread is blocked in a collective that will never end."""

    def __init__(self, job: Job) -> None:
        super().__init__(name="gradpdb-ranks", daemon=True)
        self._job, self._process = job, os.getpid()
        self._closing = threading.Event()
        self.start()

    def close(self) -> None:
        if os.getpid() == self._process:
            self._closing.set()
            self.join()

    def run(self) -> None:
        while not self._closing.wait(_LISTEN) and not self._job.lost:
            with contained("listening to other ranks"):
                news = json.loads(self._job.read("notice") or "{}")
                if news and news["meeting"] > _attended and not self._closing.wait(_GRACE):
                    self._tell(news)

    def _tell(self, news: dict[str, Any]) -> None:
        global _attended, _told
        with _stopped:
            if news["meeting"] <= _attended or time.monotonic() < _failed_at + _FOR_SILENT / 2:
                return
            if news["meeting"] == self._job.count("meetings") and _handlers:
                finding = stopped_by(news)
                _handlers[0](explain.explain(finding))
                _told = finding
            _attended = max(_attended, news["meeting"])


@contextmanager
def turn(purpose: str = "text") -> Iterator[None]:
    """Have the terminal alone. A prompt keeps it for as long as it likes."""
    job = current_job()
    if job is None:
        yield
        return
    me = f"{purpose} {job.rank} {threading.get_ident()}"
    while not job.wait(lambda: job.swap("speaker", "", me) == me, _FOR_BUSY):
        if not job.read("speaker").startswith(_PROMPT):
            break
    try:
        yield
    finally:
        job.swap("speaker", me, "")


class Meeting:
    """The ranks stop together: each reports, then one at most has the prompt."""

    def __init__(self, failure: Failure | None) -> None:
        self._failure = failure
        self._undo = ExitStack()

    def __enter__(self) -> "Meeting":
        global _attended
        self._undo.enter_context(_stopped)
        self._job = job = current_job()
        if job is not None and (failure := self._failure) is not None:
            self._number = _attended = job.count("meetings")
            job.count(f"{self._number}/came", 1)
            if failure.finding is not None and failure.born_on is None:
                job.write("notice", news_of(failure.finding, job.rank, meeting=self._number))
        return self

    def __exit__(self, *details: Any) -> None:
        self._undo.close()

    def has_prompt(self, wanted: bool) -> bool:
        """Call this once the files are written. It returns at once only on the chosen rank."""
        job, failure = self._job, self._failure
        if job is None:
            # Before the framework is there, torchrun's ranks cannot agree on one.
            launched = "TORCHELASTIC_RUN_ID" in os.environ
            return wanted and not (launched and os.environ.get("WORLD_SIZE", "1") != "1")
        if failure is None:  # an ordinary exception: the first to have one
            self._undo.enter_context(turn(_PROMPT))
            return wanted and job.count("post-mortems", 1) <= 1
        prefix = f"{self._number}/"
        wanted = wanted and failure.born_on is None
        job.append(prefix + "done", f"{job.rank if wanted else job.size} ")

        def done() -> list[int]:
            return [int(each) for each in job.read(prefix + "done").split()]

        patience = _FOR_SILENT if job.launched else _FOR_SILENT / 3  # else nobody is listening
        job.wait(lambda: len(done()) >= job.size or job.read(prefix + "chosen"), patience)
        job.wait(lambda: len(done()) >= job.count(prefix + "came"), _FOR_BUSY)
        chosen = int(job.swap(prefix + "chosen", "", str(min(done(), default=job.size))))
        if job.count(prefix + "left", 1) == 1:
            job.count("meetings", 1)
        if wanted and (chosen == job.rank or job.lost):
            self._undo.callback(job.write, prefix + "over", "yes")
            self._undo.enter_context(turn(_PROMPT))
            return True
        if chosen < job.size:  # a rank that exits makes the launcher end the others
            job.wait(lambda: job.read(prefix + "over"))
        return False


def finish(wait: bool) -> None:
    """The program has ended. With `wait`, let the others end too: our status would kill them."""
    if (job := _joined) is None:
        return
    with contained("waiting for other ranks"):
        news = json.loads(job.read("notice") or "{}")
        if news and _listener is not None:  # the others may have failed in the very last step
            job.wait(lambda: news["meeting"] <= _attended, _FOR_SILENT)
        with _stopped:
            job.count("ended", 1)
        if wait:
            job.wait(lambda: job.count("ended") >= job.count("joined"))

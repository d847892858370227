"""After an all-reduce every rank holds the NaN: find out on which one it was born.

A rank that saw the birth says so in the job's store, and the others look there. Healthy steps
never touch the store.
"""

import json
import os
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch.distributed as dist

from ....model import Finding, Membership
from ....model.findings import values as v
from ....model.findings.context import CameByCollective, OnAnotherRank
from ....model.findings.doubts import BornOnAnotherRank
from ....model.findings.remarks import NoRankSawBirth
from ....runtime import ranks
from ....runtime.ranks import Job
from ..backward.passes import Pass
from ..blame import Verdict
from ..compat import c10d
from ..record.links import Link
from ..record.recording import recording
from . import collectives

#: Seconds to wait for the rank of the birth, and before settling for weaker evidence.
_PATIENCE, _SHORT = 30.0, 2.0
#: Under `no_sync`, a birth may come this many passes before the all-reduce that spreads it.
_ACCUMULATED = 256


class _Ranks:
    """What this rank remembers of its job."""

    def __init__(self) -> None:
        #: How many backward calls it has made. Ranks that train together count alike.
        self.passes = 0
        #: The news that has already explained a failure here.
        self.used: set[str] = set()
        #: With no launcher: the default group's id and its job, which outlasts the group.
        self.grouped: tuple[int, Membership] | None = None
        #: Whether `keep_going` has waited for the other ranks once. It shows one such failure.
        self.reported = False

    def clear(self) -> None:
        """The count and the used news stay, as the job's store does."""
        self.grouped, self.reported = None, False


_state = recording.feature(_Ranks)


def membership() -> Membership | None:
    if not dist.is_available():
        return None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _launched()
    if _has_peers() and (_state.grouped is None or _state.grouped[0] != id(dist.group.WORLD)):
        connect = partial(dist.PrefixStore, "gradpdb", c10d.default_store())
        joined = Membership(dist.get_rank(), dist.get_world_size(), connect, launched=False)
        _state.grouped = (id(dist.group.WORLD), joined)
    return _state.grouped[1] if _state.grouped else None


@cache
def _launched() -> Membership | None:
    """torchrun's own store is there before the process group is, and after it."""
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    rank, size, host, port = (os.environ.get(name, "") for name in names)
    if not (rank.isdecimal() and size.isdecimal() and port.isdecimal()) or int(size) < 2:
        return None
    prefix = f"gradpdb/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

    def connect() -> Any:
        store = dist.TCPStore(host, int(port), timeout=timedelta(seconds=_PATIENCE))
        return dist.PrefixStore(prefix, store)

    return Membership(int(rank), int(size), connect, launched=True)


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def begin(run: Pass) -> None:
    if (job := ranks.current_job()) is None:
        return
    run.add_hooks(collectives.watch(run.nodes))
    if not run.is_nested:
        _state.passes += 1
        ranks.checkpoint(job)


def raised(found: Finding) -> Finding:
    """The backward pass raised on this rank."""
    job = ranks.current_job()
    return found if job is None else _claim(job, "born", found)


def explain(error: BaseException) -> Finding | None:
    """A collective breaks when another rank has left it waiting."""
    if not collectives.is_broken(error) or (job := ranks.current_job()) is None:
        return None
    if (stop := ranks.stop_elsewhere()) is not None:
        return stop
    news = _news(job, "born", _ACCUMULATED)
    return ranks.stopped_by(news) if news else None


def agree(verdict: Verdict, keep_going: bool) -> Finding:
    """Turn what this rank saw into its part of the job's story."""
    found = verdict.finding
    if (job := ranks.current_job()) is None:
        return found
    ranks.expect_failure()
    evidence = "born" if found.kind == "filter" else _evidence(verdict.told)
    if evidence == "born" or not _has_peers():
        return _claim(job, "born", found)
    own = _claim(job, "doubtful", found) if evidence else None
    job.count(f"answers/{_state.passes}", 1)

    def settled() -> object:
        return _news(job, "born") or job.count(f"answers/{_state.passes}") >= job.size

    def told() -> dict[str, Any] | None:
        return _news(job, "born", 0 if own else _ACCUMULATED)

    hurried = keep_going and _state.reported
    if not hurried and not job.wait(settled, _SHORT) and not own:
        job.wait(lambda: settled() or told(), _PATIENCE)
    _state.reported |= keep_going
    ranks.expect_failure()
    news = told() or (None if own else _news(job, "doubtful", _ACCUMULATED))
    if news is None:
        return own or replace(found, rank=job.rank, remarks=(NoRankSawBirth(), *found.remarks))
    _state.used.add(news["id"])
    return _born_elsewhere(found, news)


def _evidence(link: Link | None) -> str | None:
    """How sure it is that a value was born on this rank."""
    birth = link and link.birth
    if birth is None or any(
        k.what in (v.Unexplained, v.Received, v.BadWeight) for k in birth.options or (birth,)
    ):
        return None
    # A hook may hold a collective, and a sum that was not seen to overflow may be the all-reduce.
    unseen = birth.what is v.Hooked or (birth.what is v.Summed and not birth.element.operands)
    return "doubtful" if unseen else "born"


def _claim(job: Job, key: str, found: Finding) -> Finding:
    more: dict[str, Any] = {"pass": _state.passes, "id": f"{job.rank}/{_state.passes}"}
    job.write(key, ranks.news_of(found, job.rank, **more))
    return replace(found, rank=job.rank)


def _news(job: Job, key: str, earlier: int = 0) -> dict[str, Any] | None:
    news = json.loads(job.read(key) or "{}")
    if not news or news["rank"] == job.rank or news["id"] in _state.used:
        return None
    return news if news["pass"] >= _state.passes - earlier else None  # type: ignore[no-any-return]


def _born_elsewhere(found: Finding, news: dict[str, Any]) -> Finding:
    """Keep the arrival that this rank saw, with the cause that the other one did."""
    cause = OnAnotherRank(op="rank", rank=news["rank"], quote=news["cause"])
    return replace(
        found,
        events=(cause, CameByCollective(op="collective")),
        culprit=None,
        doubt=BornOnAnotherRank(in_earlier_call=news["pass"] < _state.passes),
        node=None,
        born_on=news["rank"],
        remarks=(),
    )

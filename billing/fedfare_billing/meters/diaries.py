"""What the diaries of a job's aggregators add up to."""

from collections.abc import Iterable
from itertools import pairwise

from fedfare_billing.periods import Span
from fedfare_billing.usage import RequestClass, Training
from fedfare_core.cluster.diary import Diary, Milestone


def repeated_spans(diaries: Iterable[Diary]) -> list[Span]:
    """When the job did work that it had to do again, in order and without overlap."""
    ordered = _in_order(diaries)
    spans = [span for diary in ordered for span in diary.lost_spans]
    spans += [(a.saved_at, b.started_at) for a, b in pairwise(ordered) if not a.stopped]
    merged: list[Span] = []
    for start, end in sorted((round(start), round(end)) for start, end in spans):
        if merged and start <= merged[-1].end:
            merged[-1] = Span(merged[-1].start, max(end, merged[-1].end))
        elif start < end:
            merged.append(Span(start, end))
    return merged


def training(diaries: Iterable[Diary]) -> Training:
    """A resumed aggregator starts its milestones anew: only those that beat the best are kept."""
    trained = [diary for diary in _in_order(diaries) if diary.round]
    milestones: list[Milestone] = []
    for milestone in (each for diary in trained for each in diary.milestones):
        if not milestones or milestone.percent > milestones[-1].percent:
            milestones.append(milestone)
    return Training(
        first_round=min((diary.first_round for diary in trained), default=1),
        last_round=max((diary.round for diary in trained), default=0),
        milestones=milestones,
    )


def counted_requests(diary: Diary) -> dict[RequestClass, tuple[int, int, int]]:
    """The requests of each class so far, with the bytes that went in and that came out."""
    traffic = diary.traffic
    return {
        "put": (traffic.get("put", 0) + traffic.get("list", 0), traffic.get("bytes_in", 0), 0),
        "get": (traffic.get("get", 0), 0, traffic.get("bytes_out", 0)),
        "free": (traffic.get("delete", 0), 0, 0),
    }


def uncounted_spans(diaries: Iterable[Diary], life: Span) -> list[Span]:
    """When a job that has ended made requests that no diary counts."""
    ordered = _in_order(diaries)
    if not ordered:
        return [life]
    last = ordered[-1]
    tail = [] if last.stopped else [Span(min(int(last.saved_at), life.end), life.end)]
    return repeated_spans(ordered) + tail


def _in_order(diaries: Iterable[Diary]) -> list[Diary]:
    return sorted(diaries, key=lambda diary: diary.started_at)

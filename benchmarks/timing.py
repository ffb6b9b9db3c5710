"""Times contenders in turn, so that a slow spell of the machine falls on all of them."""

import gc
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Job = Callable[[], Awaitable[Any]]


@dataclass(frozen=True)
class Result:
    """One row of the table. The ratio is `other / ours`, so more is better."""

    job: str
    ours: float
    other: float
    target: float | None = None
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.other / self.ours


async def timed(job: Job) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = await job()
    return time.perf_counter() - start, answer


async def medians(jobs: Mapping[str, Job], rounds: int) -> dict[str, float]:
    """For jobs that can be repeated. Their answers must be equal."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    answers = {}
    for _ in range(rounds):
        for name, job in jobs.items():
            answers.pop(name, None)
            seconds, answer = await timed(job)
            times[name].append(seconds)
            answers[name] = [_comparable(row) for row in answer]
    first, *others = answers.values()
    if not first or any(other != first for other in others):
        raise AssertionError(f"The answers of {list(jobs)} are empty or differ.")
    return {name: statistics.median(each) for name, each in times.items()}


async def totals(
    writers: Mapping[str, Callable[[Any], Awaitable[Any]]], pieces: Sequence[Any]
) -> dict[str, float]:
    """For writes: every writer is given each piece of the input in turn."""
    times = dict.fromkeys(writers, 0.0)
    for piece in pieces:
        for name, write in writers.items():
            gc.collect()  # nobody pays for the garbage of the writer before
            seconds, _ = await timed(lambda: write(piece))  # noqa: B023
            times[name] += seconds
    return times


def _comparable(row: Any) -> tuple[Any, ...]:
    values = row.model_dump(exclude={"id", "end_date"}).values()
    return tuple(
        round(v, 9) if isinstance(v, float) else v.timetuple()[:6] if hasattr(v, "year") else v
        for v in values
    )

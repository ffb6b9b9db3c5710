"""The jobs that compare speed and size."""

import asyncio
from collections.abc import AsyncIterator
from datetime import timedelta
from functools import partial
from operator import methodcaller
from typing import Any

from benchmarks import workloads
from benchmarks.contenders import Contender, Ours, PlainBeanie, RawDriver, Textbook, batches
from benchmarks.timing import Result, medians, timed, totals
from benchmarks.workloads import Row, Workload

QUERIES = [
    ("Daily summary of all sensors", methodcaller("summarize", "1d", {}), 2, 15),
    ("Hourly summary of one sensor", methodcaller("summarize", "1h", {"sensor_id": 3}), 2, 31),
    (
        "25 degrees or more per 30 minutes, all sensors",
        methodcaller("summarize", "30m", {"temperature": {"$gte": 25}}),
        0.4,
        5,
    ),
    ("All readings of one sensor, as models", methodcaller("readings", 3), 4, 5),
    ("Newest reading of each sensor", methodcaller("latest"), 3, 31),
]


async def started(database: Any, prefix: str, **contenders: Contender) -> dict[str, Any]:
    return {name: await c.start(database, f"{prefix}_{name}") for name, c in contenders.items()}


async def check_stored(contenders: dict[str, Any], expected: int) -> None:
    for name, contender in contenders.items():
        if await contender.count() != expected:
            raise AssertionError(f"{name} did not store {expected} readings.")


async def whole_workload(
    database: Any, name: str, workload: Workload
) -> AsyncIterator[tuple[str, Result]]:
    """Imports the workload with each contender, and then asks each the same questions."""
    contenders = await started(
        database,
        name,
        peer=PlainBeanie(),
        buckets=Ours(),
        native=Ours(storage="timeseries"),
        rollups=Ours(rollups=["1d"]),
        flat=PlainBeanie(flat=True),
        raw=RawDriver(),
    )
    pieces = list(batches(workload, 150_000))
    writers = {name: contender.write_many for name, contender in contenders.items()}
    took = await totals(writers, pieces)
    again = await totals({"buckets": writers["buckets"]}, pieces)
    await check_stored(contenders, len(workload))
    del pieces
    await contenders["rollups"].model.refresh_rollups()

    section = f"{name}: against the peer"
    yield section, Result("`record_many`", took["buckets"], took["peer"], 8)
    yield section, Result("`record_many`, native storage", took["native"], took["peer"], 3)
    others = f"{name}: against others"
    for job, ask, target, rounds in QUERIES:
        asked = ["peer", "buckets", "native", *["rollups"] * job.startswith("Daily")]
        times = await medians({who: partial(ask, contenders[who]) for who in asked}, rounds)
        yield section, Result(job, times["buckets"], times["peer"], target)
        if "rollups" in times:
            yield section, Result("The same from a rollup", times["rollups"], times["peer"], 25)
        yield (
            f"{name}: native storage against the peer",
            Result(job, times["native"], times["peer"]),
        )
    yield (
        others,
        Result("Importing again, against the first import", again["buckets"], took["buckets"], 0.5),
    )
    yield others, Result("`record_many`, against flat documents", took["buckets"], took["flat"])
    yield others, Result("`record_many`, against raw PyMongo", took["buckets"], took["raw"])
    disk = {who: await contenders[who].disk_bytes() / 1e6 for who in ("buckets", "flat", "peer")}
    yield others, Result("Disk, against flat documents", disk["buckets"], disk["flat"], 10, "MB")
    yield others, Result("Disk, against the peer", disk["buckets"], disk["peer"], None, "MB")
    for contender in contenders.values():
        await contender.collection.drop()


async def from_tasks(contender: Any, tasks: int, rows: list[Row]) -> None:
    waiting = iter(rows)

    async def work() -> None:
        for row in waiting:
            await contender.write_one(row)

    await asyncio.gather(*(work() for _ in range(tasks)))


async def small_writes(database: Any, scale: float) -> AsyncIterator[tuple[str, Result]]:
    for job, tasks, share, piece, target in [
        ("200 tasks, each awaiting `record()`", 200, 0.03, 4000, 4),
        ("One task awaiting `record()`", 1, 0.01, 500, 0.9),
    ]:
        workload = workloads.reference(scale * share)
        contenders = await started(
            database, f"tasks{tasks}", peer=PlainBeanie(), buckets=Ours(), textbook=Textbook()
        )
        writers = {name: partial(from_tasks, c, tasks) for name, c in contenders.items()}
        took = await totals(writers, list(batches(workload, piece)))
        await check_stored(contenders, len(workload))
        yield "reference: against the peer", Result(job, took["buckets"], took["peer"], target)
        against = Result(f"{job}, against the textbook upsert", took["buckets"], took["textbook"])
        yield "reference: against others", against

    wide = Workload(400, max(2, round(120 * scale)), timedelta(minutes=1))
    contenders = await started(database, "wide", peer=PlainBeanie(), buckets=Ours())
    took = dict.fromkeys(contenders, 0.0)
    for batch in batches(wide, wide.sensors):
        for name, contender in contenders.items():
            took[name] += (await timed(partial(contender.write_many, batch)))[0]
    await check_stored(contenders, len(wide))
    job = "400 sensors, one reading each per batch"
    yield "reference: against the peer", Result(job, took["buckets"], took["peer"], 0.8)

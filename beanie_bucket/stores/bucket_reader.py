"""Reads flat readings out of buckets, in order and in bounded memory."""

from contextlib import aclosing
from operator import itemgetter
from typing import Any

from bson import MinKey

from beanie_bucket.commands import prefilter, readings
from beanie_bucket.partials import Chunks
from beanie_bucket.selection import Selection, all_of
from beanie_bucket.spec import Key, Spec, picker
from beanie_bucket.stores.base import CHUNK, Order, Store, each
from beanie_bucket.stores.driver import Session
from beanie_bucket.values import Doc, order_all

MOST_WINDOW_BYTES = 32 * 2**20
"""A window that would take more memory than this is sorted by the server, on disk if need be."""

_OVERHEAD = 300  # bytes that Python adds to each reading


def flats_in_order(spec: Spec, buckets: list[Doc], *, newest_first: bool) -> list[Doc]:
    """The readings of buckets from one window, by time, key and arrival. Uses the buckets up."""
    if len(buckets) > 1:
        buckets.sort(key=lambda b: (order_all(spec.key_of_bucket(b)), b["part"]))
    flats = []
    for bucket in buckets:
        held = bucket["measurements"]
        held = held if isinstance(held, list) else [held]
        for path, value in zip(spec.key_paths, spec.key_of_bucket(bucket)):
            for measurement in held:
                measurement[path] = value
        flats += held
    if len(buckets) > 1:
        flats.sort(key=itemgetter(spec.time))
    return flats[::-1] if newest_first else flats


async def scan(
    store: Store, selection: Selection, order: Order, session: Session, limit: int | None
) -> Chunks:
    spec, newest_first = store.spec, order == "newest"
    names = [*spec.key_names, "start_date"] if order == "series" else ["start_date"]
    window_of = picker(names)
    remaining: Selection | None = selection
    while remaining:
        pipeline = _windows(spec, remaining, names, newest_first, limit)
        size = 100 if limit is None else max(4, min(100, limit // 4))
        batches = store.driver.batches(pipeline, size, session, store.hint(selection))
        ready: list[Doc] = []
        held: list[Doc] = []
        weight, remaining = 0, None
        async with aclosing(each(batches)) as buckets:
            async for bucket in buckets:
                if held and window_of(bucket) != window_of(held[0]):
                    ready += flats_in_order(spec, held, newest_first=newest_first)
                    held, weight = [], 0
                    if len(ready) >= min(CHUNK, limit or CHUNK):
                        yield ready
                        ready = []
                held.append(bucket)
                count = len(m) if isinstance(m := bucket["measurements"], list) else 1
                weight += count * (bucket["_each"] + _OVERHEAD) + 2 * _OVERHEAD
                if weight > MOST_WINDOW_BYTES:
                    window = list(zip(names, window_of(bucket)))
                    remaining = selection.in_buckets(prefilter.after(window, newest_first))
                    held = []
                    break
        if ready := ready + flats_in_order(spec, held, newest_first=newest_first):
            yield ready
        if remaining:
            crowded = selection.in_buckets(dict(window))
            size = max(1, min(CHUNK, MOST_WINDOW_BYTES // int(bucket["_each"] + _OVERHEAD)))
            async with aclosing(_sorted(store, crowded, order, session, limit, size)) as chunks:
                async for chunk in chunks:
                    yield chunk


def _windows(
    spec: Spec, selection: Selection, names: list[str], newest_first: bool, limit: int | None
) -> list[Doc]:
    """Buckets in the order of an index, each with its selected readings only."""
    measurements, left = readings.narrowed(spec, selection)
    if limit and not left:
        measurements = {"$slice": [measurements, -limit if newest_first else limit]}
    each_reading = {"$divide": ["$_bucket.bytes", "$transaction_count"]}
    return [
        {"$match": prefilter.prefilter(spec, selection)},
        {"$sort": dict.fromkeys(names, -1 if newest_first else 1)},
        readings.keep(spec, measurements, _each=each_reading),
        *(readings.unwind(spec, left, place=False) if left else []),
        *([{"$match": {"measurements": {"$ne": []}}}] if selection.values and not left else []),
    ]


async def _sorted(
    store: Store, selection: Selection, order: Order, session: Session, limit: int | None, size: int
) -> Chunks:
    spec, found = store.spec, store.readings(selection)
    pipeline = [*found.stages, found.sort(spec, -1 if order == "newest" else 1)]
    pipeline += [{"$limit": limit}] if limit else []
    pipeline.append(readings.keep(spec, 1))
    async with aclosing(store.driver.batches(pipeline, size, session)) as batches:
        async for rows in batches:
            yield [row["measurements"] | spec.flat_key(spec.key_of_bucket(row)) for row in rows]


async def latest(store: Store, selection: Selection, session: Session) -> list[Doc]:
    spec, found = store.spec, []
    for key, top in await _newest_parts(store, selection, (), session):
        last = (top.get("last") or [None])[0]
        # Only a reading at the window's high-water mark is sure to be newer than all lower parts'.
        if last and last[spec.time] == top["high"] and _passes(selection, last[spec.time]):
            found.append(last | spec.flat_key(key))
        elif flat := await store.newest(selection.of_series(spec, key), session):
            found.append(flat)
    return found


def _passes(selection: Selection, time: Any) -> bool:
    return not (selection.values or selection.within(time, None).is_empty) and (
        selection.start is None or time >= selection.start
    )


async def _newest_parts(
    store: Store, selection: Selection, prefix: Key, session: Session
) -> list[tuple[Key, Doc]]:
    """Each series' highest part of its newest window, by skipping through the unique index.

    The server skips on one field only, so a key of several fields takes a query for each prefix.
    """
    spec = store.spec
    if not spec.key:
        return [((), {})]
    names = [*spec.key_names[len(prefix) :], "start_date", "part"]
    group: Doc = {"_id": "$" + names[0]}
    innermost = len(prefix) + 1 == len(spec.key)
    if innermost:
        group["high"] = {"$first": "$_bucket.high"}
        group["last"] = {"$first": {"$slice": ["$measurements", -1]}}
    # Without some condition on the field, a range of time makes the planner give up skipping.
    anything = {names[0]: {"$gte": MinKey()}}
    match = all_of([spec.bucket_key(prefix), anything, *prefilter.indexed(spec, selection)])
    pipeline = [{"$match": match}, {"$sort": dict.fromkeys(names, -1)}, {"$group": group}]
    tops = [((*prefix, row["_id"]), row) for row in await store.driver.rows(pipeline, session)]
    if innermost:
        return tops
    return [top for key, _ in tops for top in await _newest_parts(store, selection, key, session)]

"""Streams of partials from stored components, for buckets that lie wholly inside one window."""

from contextlib import aclosing

from beanie_bucket.commands import groups, writes
from beanie_bucket.partials import Grouping, Partial, Stream
from beanie_bucket.periods import Grid, Period
from beanie_bucket.spec import Spec
from beanie_bucket.stores.base import CHUNK, widening
from beanie_bucket.stores.driver import Driver, Session
from beanie_bucket.values import Doc

_OPENED_AT_ONCE = 50


def of_components(
    spec: Spec,
    driver: Driver,
    match: Doc,
    own: Period,
    grouping: Grouping,
    grids: list[Grid],
    session: Session = None,
    hint: str | None = None,
) -> Stream:
    """`own` is the period of the documents that `match` finds."""
    may_be_stale = own == spec.period  # a rollup's epoch has one fingerprint

    async def ungrouped() -> Stream:
        stages = groups.as_stored(spec, grouping, may_be_stale=may_be_stale)
        batches = driver.batches([{"$match": match}, *stages], CHUNK, session, hint)
        async with aclosing(batches):
            async for rows in batches:
                partials, ids = groups.stored_partials(spec, grouping, rows), []
                if may_be_stale:
                    fresh = spec.fingerprint
                    ids = [None if r["_bucket"]["fingerprint"] == fresh else r["_id"] for r in rows]
                yield await _recomputed(spec, driver, grouping, ids, partials, session)

    async def grouped(wide: bool) -> Stream:
        stages = groups.of_components(spec, grouping, grids, wide=wide)
        batches = driver.batches([{"$match": match}, *stages], CHUNK, session, hint)
        async with aclosing(batches):
            async for rows in batches:
                partials = groups.to_partials(grouping, rows)
                ids = [row["_id"].get(groups.STALE) for row in rows]
                yield await _recomputed(spec, driver, grouping, ids, partials, session)

    if own == grouping.period and grouping.by == tuple(spec.key):
        return ungrouped()
    return widening(grouped, grouping)


async def _recomputed(
    spec: Spec,
    driver: Driver,
    grouping: Grouping,
    ids: list[object],
    partials: list[Partial],
    session: Session,
) -> list[Partial]:
    """Replace the partials that have an id: another version of the model wrote those last."""
    stale = [each for each in ids if each is not None]
    if not stale:
        return partials
    values = {}
    for first in range(0, len(stale), _OPENED_AT_ONCE):
        match = {"$match": {"_id": {"$in": stale[first : first + _OPENED_AT_ONCE]}}}
        for bucket in await driver.rows([match], session):
            writes.check_own(spec, bucket)
            key = spec.key_of_bucket(bucket)
            folds = writes.fold_part(spec, key, bucket["measurements"], (*key, bucket["part"]))
            values[bucket["_id"]] = [folds[component] for component in grouping.components]
    return [
        (group, time, stored if each is None else values[each])
        for each, (group, time, stored) in zip(ids, partials)
        if each is None or each in values
    ]

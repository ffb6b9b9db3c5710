"""Streams of partials from stored components, for buckets that lie wholly inside one window."""

from contextlib import aclosing

from beanie_bucket.commands import groups, writes
from beanie_bucket.partials import Grouping, Partial, Stream
from beanie_bucket.periods import Grid
from beanie_bucket.spec import Spec
from beanie_bucket.stores.base import CHUNK, widening
from beanie_bucket.stores.driver import Driver, Session
from beanie_bucket.values import Doc

_OPENED_AT_ONCE = 50


def of_components(
    spec: Spec,
    driver: Driver,
    match: Doc,
    grouping: Grouping,
    grids: list[Grid],
    session: Session = None,
    hint: str | None = None,
) -> Stream:
    async def stream(wide: bool) -> Stream:
        pipeline = [{"$match": match}, *groups.of_components(spec, grouping, grids, wide=wide)]
        async with aclosing(driver.batches(pipeline, CHUNK, session, hint)) as batches:
            async for rows in batches:
                partials = groups.to_partials(grouping, rows)
                if any(groups.STALE in row["_id"] for row in rows):
                    partials = await _recomputed(spec, driver, grouping, rows, partials, session)
                yield partials

    return widening(stream)


async def _recomputed(
    spec: Spec,
    driver: Driver,
    grouping: Grouping,
    rows: list[Doc],
    partials: list[Partial],
    session: Session,
) -> list[Partial]:
    """Replace the partials of buckets that another version of the model wrote last."""
    ids = [row["_id"].get(groups.STALE) for row in rows]
    stale = [each for each in ids if each is not None]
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

"""The `$group` executor of components: pipelines whose rows are partials."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from beanie_bucket.aggregates import Component
from beanie_bucket.commands.expressions import cell_of, is_present, value_at
from beanie_bucket.commands.readings import Readings
from beanie_bucket.fields import Kind
from beanie_bucket.instants import EARLIEST
from beanie_bucket.partials import Grouping, Partial, StartOver
from beanie_bucket.periods import Grid
from beanie_bucket.spec import Spec, picker
from beanie_bucket.values import Doc, dig, from_stored

STALE = "stale"

CLASSIC_ENGINE: Doc = {"$unwind": "$start_date"}
"""Changes nothing, but keeps the `$group` after it out of the slot-based engine. On 8.0 that takes
a millisecond to compile, and twice as long over documents that hold large arrays."""

_SUSPECT = 2.0**62


def of_components(
    spec: Spec, grouping: Grouping, grids: Sequence[Grid], *, wide: bool = False
) -> list[Doc]:
    """Groups whole buckets, or rollups, by what they store.

    A bucket with another fingerprint comes back as a row of its own, with its `_id` under `STALE`.
    Finding those in a second query would lose or double a bucket that is rewritten in between.
    """

    def operand(component: Component) -> Any:
        stored = "$" + spec.slots[component][0]
        if component.takes != "tagged":
            return stored
        time, value = ({"$arrayElemAt": [stored, place]} for place in (0, 1))
        tag = [time, *("$" + name for name in spec.key_names), "$part", value]
        return {"$cond": [{"$isArray": stored}, tag, None]}

    by = ["$" + spec.key[field].stored for field in grouping.by]
    fresh = {"$eq": ["$_bucket.fingerprint", spec.fingerprint]}
    identity = _identity(by, "$start_date", grids) | {STALE: {"$cond": [fresh, "$$REMOVE", "$_id"]}}
    return [CLASSIC_ENGINE, *_group(grouping, identity, operand, wide)]


def as_stored(spec: Spec, grouping: Grouping, *, may_be_stale: bool) -> list[Doc]:
    """Where each row is one bucket's or rollup's window, `$group` would only cost time."""
    paths = [spec.slots[component][0] for component in grouping.components]
    shown = [*spec.key_names, "start_date", "part", *paths]
    shown += ["_id", "_bucket.fingerprint"] if may_be_stale else []
    return [
        {"$sort": dict.fromkeys([*spec.key_names, "start_date"], 1)},
        {"$project": {"_id": 0} | dict.fromkeys(shown, 1)},
    ]


def stored_partials(spec: Spec, grouping: Grouping, documents: list[Doc]) -> list[Partial]:
    """From the documents of `as_stored`."""
    keys = list(map(spec.key_of_bucket, documents))
    columns = []
    for component in grouping.components:
        path = spec.slots[component][0]
        column = (
            [dig(d, path) for d in documents] if "." in path else [d.get(path) for d in documents]
        )
        if component.takes == "tagged":
            tags = zip(column, keys, documents)
            column = [tag and [tag[0], *key, d["part"], tag[-1]] for tag, key, d in tags]
        columns.append(_numbers(component, column))
    return list(zip(keys, [document["start_date"] for document in documents], zip(*columns)))


def _numbers(component: Component, column: list[Any]) -> list[Any]:
    if component.source is None or component.source.type.kind is Kind.FLOAT:
        return column
    return list(map(from_stored, column))


def of_readings(
    spec: Spec, grouping: Grouping, grids: Sequence[Grid], readings: Readings, *, wide: bool = False
) -> list[Doc]:
    def at(path: str) -> Any:
        return value_at(spec, path, readings.locate)

    def operand(component: Component) -> Any:
        if component.source is None or component.source.field is None:
            return 1
        value = at(component.source.field.path)
        if component.takes == "one":
            return {"$cond": [is_present(value), 1, 0]}
        if component.takes == "tagged":
            place = [*map(at, spec.key_paths), *("$" + name for name in readings.arrival)]
            return {"$cond": [is_present(value), [at(spec.time), *place, value], None]}
        if component.merge == "sum" and component.source.type.kind is Kind.BOOL:
            return {"$cond": [value, 1, 0]}
        return value

    by = [at(f.path) if f in spec.key else {"$ifNull": [at(f.path), None]} for f in grouping.by]
    identity = _identity(by, at(spec.time), grids, date_trunc=readings.in_columns)
    return readings.stages + _group(grouping, identity, operand, wide)


def _identity(by: list[Any], time: Any, grids: Sequence[Grid], *, date_trunc: bool = False) -> Doc:
    cell = cell_of(time, grids, date_trunc=date_trunc) if grids else {"$literal": EARLIEST}
    return {f"g{place}": value for place, value in enumerate(by)} | {"cell": cell}


def _group(
    grouping: Grouping, identity: Doc, operand: Callable[[Component], Any], wide: bool
) -> list[Doc]:
    """With `wide`, whole numbers are summed as decimals, which do not overflow."""
    group: Doc = {"_id": identity}
    for place, component in enumerate(grouping.components):
        value = operand(component)
        if wide and _may_overflow(component):
            value = {"$convert": {"input": value, "to": "decimal", "onError": None}}
        group[f"c{place}"] = {"$" + component.merge: value}
    return [{"$group": group}, {"$sort": {"_id": 1}}]


def _may_overflow(component: Component) -> bool:
    source = component.source
    summed = component.merge == "sum" and component.takes == "value"
    return summed and source is not None and source.type.kind in (Kind.INT, Kind.ANY)


def to_partials(grouping: Grouping, rows: list[Doc]) -> list[Partial]:
    """Raises `StartOver` where `$sum` has passed 64 bits, and gone on in floating point."""
    group_of = picker([f"g{place}" for place in range(len(grouping.by))])
    identities = [row["_id"] for row in rows]
    groups = list(map(group_of, identities))
    if any(field.type.kind is Kind.DECIMAL for field in grouping.by):
        groups = [tuple(map(from_stored, group)) for group in groups]
    columns = []
    for place, component in enumerate(grouping.components):
        name = f"c{place}"
        column = _numbers(component, [row[name] for row in rows])
        if _may_overflow(component) and any(type(v) is float and abs(v) > _SUSPECT for v in column):
            raise StartOver
        columns.append(column)
    times: list[datetime] = [identity["cell"] for identity in identities]
    return list(zip(groups, times, zip(*columns)))

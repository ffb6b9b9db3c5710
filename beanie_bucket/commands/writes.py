"""The writes to a bucket. Each is atomic, and says in its filter what it relies on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from bson import ObjectId

from beanie_bucket.aggregates import Component, columns
from beanie_bucket.batch import Batch
from beanie_bucket.errors import StorageError
from beanie_bucket.spec import FORMAT_VERSION, Key, Spec, picker
from beanie_bucket.values import Doc, dig, nest, stored_size, to_stored

PART_BYTES = 4 * 2**20
"""A part's readings take no more than this, unless it holds a single larger one."""

OPEN, HELD, SEALED = "open", "held", "sealed"

# Sorts after every ObjectId, the mark of a clean bucket. So a bucket that is written while a query
# scans the index of marks moves ahead of the scan, never behind it.
DIRTY = True

_OPERATORS = {"sum": "$inc", "min": "$min", "max": "$max"}


class Write(NamedTuple):
    """An update, or with no filter an insert."""

    filter: Doc | None
    document: Doc
    upsert: bool = False


@dataclass(slots=True)
class Group:
    """A batch's readings for one series and window, by their index, in time order."""

    key: Key
    start: datetime
    end: datetime
    indexes: list[int]


def group_by_window(spec: Spec, batch: Batch, indexes: Iterable[int]) -> list[Group]:
    keys, times, window_of = batch.keys, batch.times, spec.period.window
    windows: dict[tuple[datetime, datetime], dict[Key, list[int]]] = {}
    start = end = datetime.min
    series: dict[Key, list[int]] = {}
    for index in sorted(indexes, key=times.__getitem__):
        if times[index] >= end:
            start, end = window_of(times[index])
            series = windows[start, end] = {}
        try:
            series[keys[index]].append(index)
        except KeyError:
            series[keys[index]] = [index]
    return [
        Group(key, start, end, members)
        for (start, end), series in windows.items()
        for key, members in series.items()
    ]


class Appender:
    """Makes the writes that add a batch's readings to parts without reading what those hold."""

    def __init__(self, spec: Spec, batch: Batch) -> None:
        self._spec, self._batch = spec, batch
        self._revision = ObjectId()

    def upsert(self, group: Group, indexes: list[int]) -> Write | None:
        """Adds readings that are newer than all in their window. `None` if no part could hold them.

        If the guard fails the upsert tries to insert part 0, and the unique index refuses it.
        """
        spec, batch = self._spec, self._batch
        size = sum(map(batch.sizes.__getitem__, indexes))
        if len(indexes) > spec.max_readings or size > PART_BYTES:
            return None
        guard = spec.bucket_key(group.key)
        guard["start_date"] = group.start
        guard["transaction_count"] = {"$lte": spec.max_readings - len(indexes)}
        guard["_bucket.state"] = OPEN
        guard["_bucket.fingerprint"] = spec.fingerprint
        guard["_bucket.high"] = {"$lt": batch.times[indexes[0]]}
        guard["_bucket.bytes"] = {"$lte": PART_BYTES - size}
        update = self._update(indexes, size)
        update["$setOnInsert"] = _constants(spec, group, 0)
        return Write(guard, update, upsert=True)

    def top_up(self, bucket: Doc, indexes: list[int], *, seal: bool) -> Write:
        """Adds such readings to one part, if nobody has written it since it was read."""
        update = self._update(indexes, sum(map(self._batch.sizes.__getitem__, indexes)))
        update["$set"] = _stamp(SEALED if seal else OPEN)
        return Write(unchanged(self._spec, bucket), update)

    def _update(self, indexes: list[int], size: int) -> dict[str, Doc]:
        batch = self._batch
        pick = picker(indexes)
        times, values = pick(batch.times), [*map(pick, batch.values), ()]
        update: dict[str, Doc] = {
            "$push": {"measurements": {"$each": list(pick(batch.measurements))}},
            "$inc": {"_bucket.bytes": size},
            "$min": {"_bucket.first": times[0]},
            "$max": {"_bucket.last": times[-1], "_bucket.high": times[-1]},
            "$set": {"_bucket.revision": self._revision, "_bucket.mark": DIRTY},
        }
        for component, paths, place in self._spec.slots_by_source:
            value = component.fold(values[place], times, ())
            if value is not None:  # a stored null would win every later $min
                for path in paths:
                    update[_OPERATORS[component.merge]][path] = _storable(value)
        return update


def fold_part(
    spec: Spec, key: Key, measurements: list[Doc], place: Sequence[Any] = ()
) -> dict[Component, Any]:
    """Each stored component, from the readings themselves."""
    times = [measurement[spec.time] for measurement in measurements]
    values = columns(spec.codec, spec.sources, measurements, spec.flat_key(key))
    return {c: c.fold(values[c.source] if c.source else (), times, place) for c in spec.slots}


def component_fields(spec: Spec, components: dict[Component, Any]) -> Doc:
    """Components under their dotted paths. `None` stands for a field that must be absent."""
    return {path: _storable(components[c]) for c, paths in spec.slots.items() for path in paths}


def contents(spec: Spec, key: Key, measurements: list[Doc]) -> Doc:
    """Every field of a bucket that follows from its readings, as in `component_fields`."""
    return component_fields(spec, fold_part(spec, key, measurements)) | {
        "_bucket.fingerprint": spec.fingerprint,
        "_bucket.first": measurements[0][spec.time] if measurements else None,
        "_bucket.last": measurements[-1][spec.time] if measurements else None,
    }


def insert(
    spec: Spec, group: Group, part: int, measurements: list[Doc], state: str, high: datetime
) -> Write:
    fields = (
        {"_id": ObjectId(), **spec.bucket_key(group.key), "start_date": group.start}
        | _constants(spec, group, part)
        | contents(spec, group.key, measurements)
        | _written(measurements, state, high)
    )
    return Write(None, nest({path: value for path, value in fields.items() if value is not None}))


def rewrite(
    spec: Spec, bucket: Doc, measurements: list[Doc], *, seal: bool = False
) -> tuple[Write, Doc]:
    """Replaces a part's readings if nobody has written it since it was read.

    Also gives the part as it will then be. Fields that this model does not know are left alone.
    """
    own = bucket["_bucket"]
    state = SEALED if seal or own["state"] == SEALED else OPEN
    high = max(own["high"], measurements[-1][spec.time]) if measurements else own["high"]
    written = _written(measurements, state, high)
    after = bucket | nest(written)
    if measurements is bucket["measurements"]:
        del written["measurements"]
    fields = contents(spec, spec.key_of_bucket(bucket), measurements) | written
    obsolete = dict.fromkeys(f"_bucket.components.{name}" for name in own.get("components", ()))
    return Write(unchanged(spec, bucket), assignment(obsolete | fields)), after


def seal(spec: Spec, bucket: Doc) -> Write:
    """Closes a part for good, if nobody has written it since it was read."""
    return Write(unchanged(spec, bucket), {"$set": _stamp(SEALED)})


def assignment(fields: Doc) -> Doc:
    """The update that sets these fields, and removes those that are `None`."""
    update = {
        "$set": {path: value for path, value in fields.items() if value is not None},
        "$unset": {path: "" for path, value in fields.items() if value is None},
    }
    return {operator: named for operator, named in update.items() if named}


def identity(spec: Spec, bucket: Doc) -> Doc:
    """Names one part in a way that a sharded cluster can route."""
    return {name: bucket[name] for name in ("_id", *spec.key_names, "start_date", "part")}


def unchanged(spec: Spec, bucket: Doc) -> Doc:
    return identity(spec, bucket) | {"_bucket.revision": bucket["_bucket"]["revision"]}


def hold(spec: Spec, key: Key, start: datetime) -> Write:
    """Turns appends away from a window until its next merge. It is no change of revision."""
    window = spec.bucket_key(key) | {"start_date": start, "_bucket.state": OPEN}
    return Write(window, {"$set": {"_bucket.state": HELD}})


def check_own(spec: Spec, bucket: Doc) -> None:
    """Refuse to use a document that this model's layout and format do not describe."""
    found = dig(bucket, "_bucket.version"), dig(bucket, "_bucket.layout")
    if found != (FORMAT_VERSION, spec.layout):
        raise StorageError(
            f"The document {bucket.get('_id')} is not a bucket of {spec.name}: it has format "
            f"{found[0]} and layout {found[1]!r}, not format {FORMAT_VERSION} and "
            f"{spec.layout!r}. Give each layout a collection of its own; copy_from moves data."
        )


def _constants(spec: Spec, group: Group, part: int) -> Doc:
    return {
        "end_date": group.end,
        "part": part,
        "_bucket.version": FORMAT_VERSION,
        "_bucket.layout": spec.layout,
    }


def _written(measurements: list[Doc], state: str, high: datetime) -> Doc:
    return {
        "measurements": measurements,
        "_bucket.high": high,
        "_bucket.bytes": stored_size(measurements),
    } | _stamp(state)


def _stamp(state: str) -> Doc:
    # The revision is never a counter, which would repeat after a delete or a rollback.
    return {"_bucket.state": state, "_bucket.revision": ObjectId(), "_bucket.mark": DIRTY}


def _storable(value: Any) -> Any:
    return [value[0], to_stored(value[-1])] if type(value) is list else to_stored(value)

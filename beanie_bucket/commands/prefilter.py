"""The filter on bucket documents that finds every bucket a selection can have readings in."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from beanie_bucket.aggregates import Component
from beanie_bucket.commands.expressions import in_bucket
from beanie_bucket.instants import TICK
from beanie_bucket.selection import Selection, all_of, is_on_key, relocate, time_bounds
from beanie_bucket.spec import Spec
from beanie_bucket.values import Doc

NOT_EMPTIED = {"transaction_count": {"$gt": 0}}

_BOUNDS = {
    "$gt": [("max", "$gt")],
    "$gte": [("max", "$gte")],
    "$lt": [("min", "$lt")],
    "$lte": [("min", "$lte")],
    "$eq": [("min", "$lte"), ("max", "$gte")],
}


def prefilter(spec: Spec, selection: Selection) -> Doc:
    parts = []
    # Within a window that the range cuts, the bounds of a part say whether it is needed.
    if selection.start and not is_edge(spec, selection.start):
        parts.append({"_bucket.last": {"$gte": selection.start}})
    if selection.end and not is_edge(spec, selection.end):
        parts.append({"_bucket.first": {"$lt": selection.end}})
    values = [_implied(spec, clause) for clause in selection.values]
    return all_of([*indexed(spec, selection), *values, *parts, *selection.buckets, NOT_EMPTIED])


def indexed(spec: Spec, selection: Selection) -> list[Doc]:
    """The conditions that the unique index answers by itself."""
    series = [relocate(clause, in_bucket(spec)) for clause in selection.series]
    return [*series, _overlapping(spec, selection.start, selection.end)]


def is_edge(spec: Spec, instant: datetime) -> bool:
    return spec.period.window(instant)[0] == instant


def names_series(spec: Spec, selection: Selection) -> bool:
    """Whether the filters list the series, so that the unique index is the one to use."""
    named = {
        path
        for clause in selection.series
        for path, condition in clause.items()
        if isinstance(condition, dict) and condition.keys() & {"$eq", "$in"}
    }
    return named >= set(spec.key_paths)


def starting_within(spans: Sequence[tuple[datetime, datetime]]) -> Doc:
    return {"$or": [{"start_date": {"$gte": start, "$lt": end}} for start, end in spans]}


def after(fields: Sequence[tuple[str, Any]], descending: bool) -> Doc:
    """Documents that sort after these values of these fields."""
    beyond = "$lt" if descending else "$gt"
    return {
        "$or": [
            dict(fields[:place]) | {name: {beyond: value}}
            for place, (name, value) in enumerate(fields)
        ]
    }


def _overlapping(spec: Spec, start: datetime | None, end: datetime | None) -> Doc:
    bounds = {"$gte": start and spec.period.window(start)[0], "$lt": end}
    bounds = {operator: bound for operator, bound in bounds.items() if bound}
    return {"start_date": bounds} if bounds else {}


def _implied(spec: Spec, clause: Doc) -> Doc:
    """What must hold of a bucket for any of its readings to pass. `{}` if nothing is known."""
    ((name, condition),) = clause.items()
    if name == "$and":
        return all_of([_implied(spec, inner) for inner in condition])
    if is_on_key(spec, clause):
        return relocate(clause, in_bucket(spec))
    if name == "$or":
        branches = [_implied(spec, inner) for inner in condition]
        return {"$or": branches} if all(branches) else {}
    if name.startswith("$"):
        return {}
    if bounds := time_bounds(spec, clause):
        return _overlapping(spec, *bounds)
    if name == spec.time and (times := [time for time in condition.get("$in", ()) if time]):
        return _overlapping(spec, min(times), max(times) + TICK)
    return _within_extremes(spec, name, condition)


def _within_extremes(spec: Spec, path: str, condition: Doc) -> Doc:
    source = next(
        (s for s in spec.sources if s.on_server and s.field and s.field.path == path), None
    )
    tests = [
        {slots[0]: {operator: operand}}
        for asked, operand in condition.items()
        for merge, operator in _BOUNDS.get(asked, ())
        if source and operand is not None and not hasattr(operand, "pattern")
        if (slots := spec.slots.get(Component(merge, source)))  # type: ignore[arg-type]
    ]
    if not tests:
        return {}
    return {"$or": [all_of(tests), {"_bucket.fingerprint": {"$ne": spec.fingerprint}}]}

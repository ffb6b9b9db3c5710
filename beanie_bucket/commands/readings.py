"""Pipelines that get at the selected readings, in either storage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from beanie_bucket.commands.expressions import (
    Locate,
    as_expression,
    in_bucket,
    in_native,
    with_defaults,
)
from beanie_bucket.commands.prefilter import is_edge, prefilter
from beanie_bucket.instants import TICK
from beanie_bucket.selection import LOGICAL, Selection, all_of, paths_in, relocate
from beanie_bucket.spec import META, Spec
from beanie_bucket.values import Doc


@dataclass(frozen=True)
class Readings:
    """Stages that give one document for each selected reading."""

    stages: list[Doc]
    locate: Locate
    arrival: tuple[str, ...]
    """The fields that put one series' ties in their order of arrival."""
    in_columns: bool = False
    """Whether the server groups them a column at a time, where `$dateTrunc` is much the fastest."""

    def sort(self, spec: Spec, direction: int, *, by_series: bool = False) -> Doc:
        paths = [*spec.key_paths, spec.time] if by_series else [spec.time, *spec.key_paths]
        return {"$sort": dict.fromkeys([*map(self.locate, paths), *self.arrival], direction)}


def narrowed(spec: Spec, selection: Selection) -> tuple[Any, list[Doc]]:
    """A bucket's selected measurements as an expression, and the filters that it leaves out."""
    this = in_bucket(spec, "$this")
    tests, left = [], []
    for clause in [*_cutting(spec, selection), *selection.values]:
        if test := as_expression(spec, clause, this):
            tests.append(test)
        else:
            left.append(clause)
    if not tests:
        return "$measurements", left
    kept: Doc = {"$filter": {"input": "$measurements", "cond": all_of(tests)}}
    if len(left) == len(selection.values):  # only the range narrows, and it cuts few buckets
        inside = [{"$gte": ["$start_date", selection.start]}] if selection.start else []
        inside += [{"$lte": ["$end_date", selection.end]}] if selection.end else []
        kept = {"$cond": [{"$and": inside}, "$measurements", kept]}
    return kept, left


def keep(spec: Spec, measurements: Any, **more: Any) -> Doc:
    names = (*spec.key_names, "start_date", "part")
    return {"$project": {"_id": 0, **dict.fromkeys(names, 1), "measurements": measurements, **more}}


def unwind(spec: Spec, filters: Sequence[Doc], *, place: bool = True) -> list[Doc]:
    options = {"path": "$measurements"} | ({"includeArrayIndex": "_place"} if place else {})
    return [{"$unwind": options}, *_matching(spec, filters, in_bucket(spec))]


def from_buckets(spec: Spec, selection: Selection, *, ordered: bool = True) -> Readings:
    measurements, left = narrowed(spec, selection)
    stages = [{"$match": prefilter(spec, selection)}]
    if measurements != "$measurements":
        stages.append(keep(spec, measurements))
    stages += unwind(spec, left, place=ordered)
    return Readings(stages, in_bucket(spec), ("part", "_place"))


def counting(spec: Spec, selection: Selection) -> list[Doc]:
    measurements, left = narrowed(spec, selection)
    if left:
        return [*from_buckets(spec, selection, ordered=False).stages, {"$count": "count"}]
    size = "$transaction_count" if measurements == "$measurements" else {"$size": measurements}
    return [{"$match": prefilter(spec, selection)}, {"$group": {"_id": 0, "count": {"$sum": size}}}]


def places(spec: Spec, selection: Selection, ids: list[Any]) -> list[Doc]:
    """Where in each of these buckets the readings are that pass the filters on values."""
    found = {"revision": {"$first": "$_bucket.revision"}, "places": {"$push": "$_place"}}
    return [
        {"$match": {"_id": {"$in": ids}}},
        *unwind(spec, selection.values),
        {"$group": {"_id": "$_id", **found}},
    ]


def from_native(spec: Spec, selection: Selection) -> Readings:
    locate = in_native(spec)
    stages = [{"$match": native_filter(spec, selection)}]
    values = [_inclusive(spec, clause) for clause in selection.values]
    return Readings(stages + _matching(spec, values, locate), locate, ("_id",))


def native_filter(spec: Spec, selection: Selection) -> Doc:
    """Series and range, without the filters on values."""
    clauses = [*selection.series, *range_clauses(spec, selection)]
    return all_of([relocate(_inclusive(spec, clause), in_native(spec)) for clause in clauses])


def _inclusive(spec: Spec, clause: Doc) -> Doc:
    """5.0.3 cuts a `$lt` on time to whole seconds, and so misses readings in the last of them."""
    ((name, condition),) = clause.items()
    if name in LOGICAL:
        return {name: [_inclusive(spec, inner) for inner in condition]}
    if name == spec.time and condition.get("$lt"):
        return {name: {"$lte": condition["$lt"] - TICK}}
    return clause


def range_clauses(spec: Spec, selection: Selection) -> list[Doc]:
    bounds = (("$gte", selection.start), ("$lt", selection.end))
    return [{spec.time: {operator: bound}} for operator, bound in bounds if bound]


def flatten(spec: Spec, readings: Readings, *, native: bool) -> list[Doc]:
    """Stages that turn those documents into flat readings, with every field."""
    paths = [field.path for field in spec.codec.fields]
    defaults = with_defaults(spec, paths, readings.locate)
    stages = [{"$addFields": defaults}] if defaults else []
    key = {path: "$" + readings.locate(path) for path in spec.key_paths}
    root = {"$mergeObjects": [key, "$$ROOT" if native else "$measurements", key]}
    stages.append({"$replaceRoot": {"newRoot": root}})
    if native:
        stages.append({"$project": {name: 0 for name in ("_id", META) if name not in key}})
    return stages


def _cutting(spec: Spec, selection: Selection) -> list[Doc]:
    """The ends of the range that fall inside a bucket. The prefilter has dealt with the others."""
    return [
        clause
        for clause in range_clauses(spec, selection)
        if not is_edge(spec, *clause[spec.time].values())
    ]


def _matching(spec: Spec, filters: Sequence[Doc], locate: Locate) -> list[Doc]:
    if not filters:
        return []
    defaults = with_defaults(spec, [p for clause in filters for p in paths_in(clause)], locate)
    match = {"$match": all_of([relocate(clause, locate) for clause in filters])}
    return [{"$addFields": defaults}, match] if defaults else [match]

"""Aggregation expressions: a reading's values, filters on them, and the cell of a time."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from beanie_bucket.codec import Codec
from beanie_bucket.fields import SCALARS, Kind, Type, find_field, stored_fields, stored_name
from beanie_bucket.instants import TICK
from beanie_bucket.periods import Grid
from beanie_bucket.selection import COMPARISONS, LOGICAL, MEMBERSHIPS
from beanie_bucket.spec import META, Spec
from beanie_bucket.values import Doc

Locate = Callable[[str], str]
"""From a flat document's path to where a pipeline's documents have it, without the first `$`."""

_TRANSLATABLE = SCALARS - {Kind.ID, Kind.ENUM}
_TRUNC_ORIGIN = datetime(2000, 1, 1)


def in_bucket(spec: Spec, measurement: str = "measurements") -> Locate:
    """For an unwound bucket or, given a variable such as "$this", for one of its measurements."""
    keys = dict(zip(spec.key_paths, spec.key_names))
    return lambda path: keys.get(path) or f"{measurement}.{path}"


def in_native(spec: Spec) -> Locate:
    keys = dict(zip(spec.key_paths, spec.key_names))
    return lambda path: f"{META}.{keys[path]}" if path in keys else path


def value_at(spec: Spec, path: str, locate: Locate) -> Any:
    """A field's value, which is its default in readings stored before the field existed."""
    top, _, inner = path.partition(".")
    completed = with_defaults(spec, [top], locate).get(locate(top))
    if completed is None:
        return "$" + locate(path)
    return {"$let": {"vars": {"top": completed}, "in": f"$$top.{inner}"}} if inner else completed


def with_defaults(spec: Spec, paths: Sequence[str], locate: Locate) -> Doc:
    """The `$addFields` that complete the fields on these paths. Most models need none."""
    tops = {path.partition(".")[0] for path in paths} - {spec.time, *spec.key_paths}
    added = {}
    for name, info in stored_fields(spec.codec.model).items():
        if (top := stored_name(name, info)) in tops:
            stored = "$" + locate(top)
            if (completed := _completed(spec.codec, info, stored, ())) != stored:
                added[locate(top)] = completed
    return added


def _completed(codec: Codec, info: FieldInfo, stored: str, seen: tuple[type, ...]) -> Any:
    value: Any = stored
    held = Type.of(info.annotation)
    if held.kind is Kind.MODEL and held.annotation not in seen:
        model: type[BaseModel] = held.annotation
        inner = {}
        for name, field in stored_fields(model).items():
            path = f"{stored}.{stored_name(name, field)}"
            if (completed := _completed(codec, field, path, (*seen, model))) != path:
                inner[stored_name(name, field)] = completed
        if inner:
            value = {
                "$cond": [_is_type(stored, "object"), {"$mergeObjects": [stored, inner]}, stored]
            }
    default = codec.default(info)
    if default is None:
        return value
    return {"$cond": [_is_type(stored, "missing"), {"$literal": default}, value]}


def _is_type(value: str, name: str) -> Doc:
    return {"$eq": [{"$type": value}, name]}


def as_expression(spec: Spec, clause: Doc, locate: Locate) -> Doc | None:
    """A filter as an expression with the same meaning, or `None` if it is not a simple one."""
    ((name, condition),) = clause.items()
    if name in LOGICAL:
        branches = [as_expression(spec, inner, locate) for inner in condition]
        if None in branches:
            return None
        return {"$not": [{"$or": branches}]} if name == "$nor" else {name: branches}
    if name == "$expr" or len(condition) != 1:
        return None
    field = find_field(spec.codec.model, name)
    ((operator, operand),) = condition.items()
    kind = field.type.kind
    if spec.codec.has_own_encoder(field) or operator not in (*COMPARISONS, *MEMBERSHIPS):
        return None
    ordering = operator in ("$gt", "$gte", "$lt", "$lte")
    operands = operand if operator in MEMBERSHIPS else [operand]
    if kind not in (_TRANSLATABLE if ordering else SCALARS) or (ordering and operand is None):
        return None
    if any(hasattr(each, "pattern") for each in operands):
        return None
    value = value_at(spec, name, locate)
    if field.type.optional and not ordering:
        value = {"$ifNull": [value, None]}  # a filter takes a missing field for null
    test = {"$in" if operator in MEMBERSHIPS else operator: [value, {"$literal": operand}]}
    if operator == "$nin":
        return {"$not": [test]}
    if field.type.optional and operator in ("$lt", "$lte"):
        return {"$and": [is_present(value), test]}  # in an expression null is less than anything
    return test


def is_present(value: Any) -> Doc:
    return {"$gt": [value, None]}


def cell_of(time: Any, grids: Sequence[Grid], *, date_trunc: bool = False) -> Any:
    """The start of the cell that holds `time`: a binary search for the grid, then arithmetic.

    With `date_trunc`, that operator does the arithmetic where it can. It is given no zone.
    """
    if len(grids) > 1:
        half = len(grids) // 2
        earlier, later = cell_of(time, grids[:half]), cell_of(time, grids[half:])
        return {"$cond": [{"$lt": [time, grids[half].start]}, earlier, later]}
    start, origin, step = grids[0]
    if step is None:
        return {"$literal": start}
    cell: Doc = {"$subtract": [time, {"$mod": [{"$subtract": [time, origin]}, step // TICK]}]}
    if date_trunc and not (origin - _TRUNC_ORIGIN) % step:
        cell = {"$dateTrunc": {"date": time, "unit": "millisecond", "binSize": step // TICK}}
    return cell if origin == start else {"$max": [start, cell]}

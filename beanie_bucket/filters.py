"""Checks a user's filters and ranges, and sorts them into a `Selection`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from beanie.odm.fields import ExpressionField
from beanie.odm.operators.find.comparison import Eq
from bson import Regex
from pydantic import ConfigDict, TypeAdapter, ValidationError

from beanie_bucket.codec import encode_plainly
from beanie_bucket.errors import ArgumentError
from beanie_bucket.fields import NUMBERS, SCALARS, Field, Kind, Type, find_field
from beanie_bucket.instants import (
    EARLIEST,
    LATEST,
    TICK,
    check_not_compact_date,
    to_instant,
    to_instants,
)
from beanie_bucket.selection import (
    COMPARISONS,
    LOGICAL,
    MEMBERSHIPS,
    Selection,
    all_of,
    is_on_key,
    relocate,
    time_bounds,
)
from beanie_bucket.spec import Spec
from beanie_bucket.values import Doc, from_stored, plain

_OTHER_OPERATORS = re.compile(
    r"\$(regex|options|exists|type|mod|size|bits(All|Any)(Set|Clear)"
    r"|geoWithin|geoIntersects)"
)
_DEEPEST = 40


def narrow(spec: Spec, selection: Selection, filters: tuple[object, ...]) -> Selection:
    for clause in [clause for given in filters for clause in _clauses(spec, given, 0)]:
        if bounds := time_bounds(spec, clause):
            selection = _within(selection, *bounds)
        elif is_on_key(spec, clause):
            selection = replace(selection, series=(*selection.series, clause))
        else:
            selection = replace(selection, values=(*selection.values, clause))
    return selection


def between(spec: Spec, selection: Selection, start: object, end: object) -> Selection:
    first, last = (None if bound is None else _instant(spec, bound) for bound in (start, end))
    if first and last and first > last:
        raise ArgumentError(f"The range is reversed: its start {start} is after its end {end}.")
    return _within(selection, first, last)


def _within(selection: Selection, start: datetime | None, end: datetime | None) -> Selection:
    """A bound beyond all the years that readings can have is an open end."""
    start = start if start and start > EARLIEST + TICK else None
    return selection.within(start, end if end and end < LATEST else None)


def _clauses(spec: Spec, given: object, depth: int, prefix: str = "") -> Iterator[Doc]:
    """Checked filters that together mean `given`."""
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"{given!r} is not a filter. Use an expression such as "
            f"{spec.name}.reading.{spec.codec.time.name} >= start, or a MongoDB filter dict."
        )
    if depth > _DEEPEST:
        raise ArgumentError(f"A filter may be nested {_DEEPEST} levels deep at most.")
    for name, condition in given.items():
        name = str(name)
        if name in LOGICAL:
            if not isinstance(condition, list | tuple) or not condition:
                raise ArgumentError(f"{name} needs a list of one or more filters.")
            branches = [list(_clauses(spec, inner, depth + 1, prefix)) for inner in condition]
            if name == "$and":
                yield from (clause for branch in branches for clause in branch)
            else:
                yield {name: [all_of(branch) or {"$expr": True} for branch in branches]}
        elif name == "$expr":
            yield relocate({name: encoded(condition)}, lambda path: field_of(spec, path).path)
        elif name.startswith("$"):
            raise ArgumentError(f"{name} cannot filter readings. Use it in aggregate().")
        else:
            field = field_of(spec, prefix + name)
            # `Model.key == value` compares, even if the value came from a request as {"$ne": 0}.
            if isinstance(given, Eq) and not isinstance(condition, re.Pattern | Regex):
                condition = {"$eq": condition}
            checked = _condition(spec, field, condition)
            if "$regex" in checked:  # it and its $options cannot be parted
                yield {field.path: checked}
            else:
                yield from ({field.path: {op: operand}} for op, operand in checked.items())


def field_of(spec: Spec, name: str) -> Field:
    """A reading's field, by any name that it has on the reading or, for a key, on the bucket."""
    for field, declared in spec.key.items():
        if str(name) == declared.stored:
            return field
    return find_field(spec.codec.model, name)


def _condition(spec: Spec, field: Field, condition: object) -> Doc:
    if isinstance(condition, re.Pattern | Regex):
        condition = {"$regex": condition}
    if not (isinstance(condition, Mapping) and any(str(op).startswith("$") for op in condition)):
        condition = {"$eq": condition}
    checked: Doc = {}
    for operator, operand in condition.items():
        if operator in COMPARISONS:
            checked[operator] = _operand(spec, field, operand)
            if operator not in ("$eq", "$ne"):
                _check_ordered(spec, field, checked[operator])
        elif operator == "$elemMatch":
            checked[operator] = _element_filter(spec, field, operand)
        elif operator in (*MEMBERSHIPS, "$all"):
            if isinstance(operand, str | bytes | Mapping) or not hasattr(operand, "__iter__"):
                raise ArgumentError(f"{operator} on {field.name!r} needs a list, not {operand!r}.")
            items = [
                _condition(spec, field, item)
                if operator == "$all" and isinstance(item, Mapping) and "$elemMatch" in item
                else _operand(spec, field, item)
                for item in operand
            ]
            # An empty $all matches nothing on a server, but everything on the mock.
            checked["$in" if operator == "$all" and not items else operator] = items
        elif operator == "$not":
            checked[operator] = _condition(spec, field, operand)
        elif _OTHER_OPERATORS.fullmatch(str(operator)):
            if operator == "$options" and "$regex" in condition and operand is None:
                continue  # Beanie's RegEx gives its options even when there are none
            _check_applies(spec, field, operator, operand)
            checked[operator] = encoded(operand)
        else:
            raise ArgumentError(f"{operator!r} on {field.name!r} is not a filter operator.")
    return checked


def _element_filter(spec: Spec, field: Field, given: object) -> Doc:
    if not isinstance(given, Mapping) or not given:
        raise ArgumentError(f"$elemMatch on {field.name!r} needs a filter, not {given!r}.")
    if all(str(name).startswith("$") and name not in LOGICAL for name in given):
        return _condition(spec, field, given)
    clauses = _clauses(spec, given, 0, f"{field.name}.")
    return all_of([relocate(c, lambda path: path[len(field.path) + 1 :]) for c in clauses])


def _check_applies(spec: Spec, field: Field, operator: str, operand: object) -> None:
    if operand is None:
        raise ArgumentError(f"{operator} on {field.name!r} needs a value, not None.")
    textless = field.type.kind in SCALARS - {Kind.TEXT, Kind.ENUM}
    if operator == "$regex" and textless and not spec.codec.has_own_encoder(field):
        raise ArgumentError(f"$regex matches only text, and {field.name!r} is {field.type}.")


def _check_ordered(spec: Spec, field: Field, stored: object) -> None:
    if spec.codec.has_own_encoder(field) and isinstance(stored, str | bytes | list | dict):
        raise ArgumentError(
            f"bson_encoders stores {field.name!r} as {type(stored).__name__}, whose order need "
            "not be that of its values. Compare it with == or $in, or convert it in $expr."
        )


def _operand(spec: Spec, field: Field, given: object) -> Any:
    """A value to compare with, as the field stores it. One of another type would match nothing."""
    if isinstance(given, ExpressionField):
        raise ArgumentError(f"To compare {field.name!r} with another field, use $expr.")
    if given is None:
        return None
    value, held = plain(from_stored(given)), Type.of(field.type.annotation)
    if field == spec.codec.time:
        return _instant(spec, value)
    if held.item and not isinstance(value, list | tuple | set | frozenset):
        held = held.item
    try:
        if held.kind in NUMBERS and not spec.codec.has_own_encoder(field):
            number = Decimal if held.kind is Kind.DECIMAL else int | float
            value = _adapter(number).validate_python(value)
        elif held.kind is Kind.TEXT:
            is_pattern = isinstance(value, re.Pattern | Regex)
            value = value if is_pattern else _adapter(str).validate_python(value)
        elif held.kind in SCALARS or held.kind is Kind.MODEL or held.item:
            if held.kind in (Kind.TIME, Kind.DATE):
                check_not_compact_date(value)
            value = _adapter(held.annotation).validate_python(value, by_alias=True, by_name=True)
        stored = spec.codec.encode(value)
    except (ValueError, ArithmeticError) as error:
        raise ArgumentError(
            f"{field.name!r} is {field.type} and cannot be compared with {given!r}."
        ) from error
    if isinstance(value, set | frozenset) and len(value) > 1:
        raise ArgumentError(
            f"A set is stored in no fixed order, so {field.name!r} cannot be compared with one. "
            "Use $all and $size."
        )
    return stored


def _instant(spec: Spec, given: object) -> datetime:
    """A time in a query. One beyond the years that readings can have stops at their edge."""
    try:
        moment: datetime = _adapter(datetime).validate_python(plain(given))
    except ValidationError as error:
        raise ArgumentError(
            f"{given!r} is not a time. Use a datetime, an ISO 8601 string or an epoch."
        ) from error
    if not EARLIEST.year < moment.year < LATEST.year - 1:
        return min(max(to_instant(moment.replace(tzinfo=None)), EARLIEST), LATEST)
    try:
        check_not_compact_date(given)
        return to_instants([moment], allow_naive=spec.period.zone.is_utc)[0]
    except ValueError as error:
        raise ArgumentError(f"{given!r} cannot be used in a query: {error}.") from error


def encoded(value: object) -> Any:
    try:
        return encode_plainly(value)
    except Exception as error:
        raise ArgumentError(f"{value!r} cannot be sent to MongoDB: {error}") from error


@lru_cache(maxsize=256)
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    if Type.of(annotation).kind is Kind.MODEL:  # it has a configuration of its own
        return TypeAdapter(annotation)
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))

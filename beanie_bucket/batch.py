"""Validates readings and turns them into a batch: columns of what will be stored.

The checks run on whole columns, at C speed, and only say that something is wrong. A batch that
fails is cleaned and then halved until the faults are found, so clean input pays for neither.
"""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from itertools import chain
from operator import is_
from types import NoneType
from typing import Any

from bson import Decimal128, Int64
from pydantic import BaseModel, RootModel, ValidationError

from beanie_bucket.aggregates import Source
from beanie_bucket.codec import OFFSET
from beanie_bucket.errors import InvalidReadingError, UnknownFieldError
from beanie_bucket.fields import SCALARS, Field, Kind, find_field, stored_name
from beanie_bucket.instants import check_not_compact_date, stored_offset, to_instant, to_instants
from beanie_bucket.spec import Key, Spec
from beanie_bucket.values import INT64, Doc, as_rows, from_stored, plain, stored_size

MOST_VALUE_BYTES = 16 * 2**10
"""For a key, or the value of a computed field: they sit beside the readings in the document."""
LARGEST_SUMMAND = 1e290
"""No number of readings that a database can hold adds up to infinity from here."""

# Few enough that the models die young. In thousands they outlive two garbage collections, and set
# off full ones that cost more than all the rest.
_ROWS_AT_ONCE = 125
_DEEPEST = 90  # MongoDB allows 100 levels, and the bucket takes some
_TYPES: dict[Kind, set[type]] = {
    Kind.BOOL: {bool},
    Kind.INT: {int, Int64},
    Kind.FLOAT: {float, int, Int64},
    Kind.TEXT: {str},
    Kind.TIME: {datetime},
}
_NUMBERS = {bool, int, Int64, float, Decimal, NoneType}
_FIXED_SIZE = frozenset({Kind.BOOL, Kind.INT, Kind.FLOAT, Kind.TIME})


@dataclass(slots=True)
class Batch:
    """Valid readings in their order of arrival. Every list has one item for each reading."""

    keys: list[Key]
    times: list[datetime]
    measurements: list[Doc]
    sizes: list[int]
    values: list[list[Any]]
    """A column for each of the spec's sources."""

    @classmethod
    def empty(cls, spec: Spec) -> "Batch":
        return cls([], [], [], [], [[] for _ in spec.sources])

    def __len__(self) -> int:
        return len(self.times)

    def extend(self, other: "Batch") -> None:
        self.keys += other.keys
        self.times += other.times
        self.measurements += other.measurements
        self.sizes += other.sizes
        for column, more in zip(self.values, other.values):
            column += more


class _Fault(Exception):
    def __init__(self, field: str | None, reason: str) -> None:
        self.field, self.reason = field, reason


class Validator:
    def __init__(self, spec: Spec, most_bytes: int) -> None:
        self._spec, self._most_bytes = spec, most_bytes
        codec = self._codec = spec.codec
        measured = [field for field in codec.fields if field not in spec.key]
        self._names = [spec.time, *(field.path for field in measured if field != codec.time)]
        self._names += [OFFSET] * codec.keep_offset
        self._fields = [(field, field in codec.encoded) for field in codec.fields]
        self._fixed_size = None
        if not codec.allows_extra and all(
            field.type.kind in _FIXED_SIZE and not codec.has_own_encoder(field)
            for field in measured
        ):
            self._fixed_size = stored_size(dict.fromkeys(self._names, 0.0))
        self._small_key = all(field.type.kind is Kind.INT for field in spec.key)
        summed = {c.source for c in spec.slots if c.merge == "sum" and c.takes == "value"}
        kept = {c.source for c in spec.slots if c.merge != "sum"}
        self._sources = [(source, source in summed, source in kept) for source in spec.sources]
        self._always_loads = bool(codec.encoded or codec.has_validators) or not all(
            source.on_server and source.field in codec.fields for source in spec.sources
        )

    def check(self, rows: list[Any], position: int = 0) -> Iterator[Batch | InvalidReadingError]:
        """Runs of valid readings and an error for each other, in order, from `position` on."""
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[first : first + _ROWS_AT_ONCE]
            try:
                batch = None if _has_numpy(some) else self._build(some)
            except _Fault:
                batch = None
            if batch is None:
                yield from self._isolate([cleaned(row) for row in some], position + first)
            else:
                yield batch

    def _isolate(self, rows: list[Any], position: int) -> Iterator[Batch | InvalidReadingError]:
        try:
            found: Batch | InvalidReadingError | None = self._build(rows)
        except _Fault as fault:
            found = self._error(fault, position) if len(rows) == 1 else None
        if found is None:
            half = len(rows) // 2
            yield from self._isolate(rows[:half], position)
            yield from self._isolate(rows[half:], position + half)
        else:
            yield found

    def _error(self, fault: _Fault, position: int) -> InvalidReadingError:
        where = f"{fault.field}: " if fault.field else ""
        error = InvalidReadingError(
            f"The reading at position {position} is invalid: {where}{fault.reason}. Correct it, "
            "or leave such readings out with record_many(on_invalid='skip')."
        )
        error.position, error.field, error.__cause__ = position, fault.field, fault.__cause__
        return error

    def _build(self, rows: list[Any]) -> Batch:
        spec, codec = self._spec, self._codec
        name = None
        try:
            readings = codec.validate(rows)
            held = [reading.__dict__ for reading in readings]
            columns = {}
            for field, encoded in self._fields:
                name = field.name
                column = [values[name] for values in held]
                if encoded:
                    columns[field.path] = _finite(codec.encode(column))
                    continue
                column = columns[field.path] = _checked(field, column)
                if field.path == spec.time:
                    columns[field.path] = to_instants(column, allow_naive=spec.period.zone.is_utc)
                    if min(columns[field.path]).year < 1974:
                        _refuse_compact_dates(rows, field)
                    if codec.keep_offset:
                        columns[OFFSET] = list(map(stored_offset, column))
            name = None
            batch = self._assemble(columns, readings)
            # What is stored must load, and an instance may have been changed since it was made.
            if self._always_loads or any(map(is_, readings, rows)):
                flats = [m | spec.flat_key(key) for m, key in zip(batch.measurements, batch.keys)]
                readings = self._loaded(flats, columns)
        except _Fault:
            raise
        except ValidationError as error:
            first = error.errors()[0]
            missing = " (NaN counts as None)" if first["input"] is None else ""
            field_name = _field_at(codec.model, first["loc"][1:])
            raise _Fault(field_name, first["msg"] + missing) from error
        except Exception as error:  # the user's validators and encoders may raise anything
            reason = str(error) if type(error) is ValueError else repr(error)
            raise _Fault(name, reason) from error
        for source, summed, kept in self._sources:
            try:
                if source.on_server and source.field and source.field.path in columns:
                    values = columns[source.field.path]
                    if source.type.kind is Kind.DECIMAL:
                        values = list(map(from_stored, values))
                else:
                    values = _finite(source.of_readings(readings))
                batch.values.append(_within_limits(source, values, summed, kept))
            except Exception as error:
                raise _Fault(source.name, f"its computed field cannot use it: {error}") from error
        return batch

    def _loaded(self, flats: list[Doc], columns: dict[str, list[Any]]) -> list[Any]:
        codec = self._codec
        readings = codec.parse(flats)
        for field, encoded in self._fields if codec.has_validators else ():
            loaded = [getattr(reading, field.name) for reading in readings]
            if field == codec.time:
                loaded = list(map(to_instant, loaded))
            elif encoded and field.type.kind not in SCALARS and field.type.annotation is not bytes:
                continue  # equal collections need not be stored in the same order
            if (codec.encode(loaded) if encoded else loaded) != columns[field.path]:
                raise _Fault(field.name, "it would load changed: a validator is not idempotent")
        return readings

    def _assemble(self, columns: dict[str, list[Any]], readings: list[Any]) -> Batch:
        spec = self._spec
        measurements = as_rows({name: columns[name] for name in self._names}, len(readings))
        if self._codec.allows_extra:
            for measurement, reading in zip(measurements, readings):
                extra = _finite(self._codec.encode(reading.model_extra or {}))
                if taken := extra.keys() & {"_id", "metadata", *self._names}:
                    raise _Fault(taken.pop(), "an extra field cannot have this name")
                measurement |= extra
        if self._fixed_size:
            sizes = [self._fixed_size] * len(readings)
        else:
            sizes = list(map(stored_size, measurements))
            if max(sizes) > self._most_bytes:
                name, _ = max(measurements[0].items(), key=lambda item: stored_size(item[1]))
                raise _Fault(
                    name, f"the reading takes {max(sizes):,} bytes, over {self._most_bytes:,}"
                )
        keys = list(zip(*[columns[path] for path in spec.key_paths])) or [()] * len(readings)
        if not self._small_key:
            for field in spec.key:
                if max(map(stored_size, set(columns[field.path]))) > MOST_VALUE_BYTES:
                    raise _Fault(field.name, f"a key takes at most {MOST_VALUE_BYTES:,} bytes")
        return Batch(keys, columns[spec.time], measurements, sizes, [])


def _checked(field: Field, column: list[Any]) -> list[Any]:
    """A column that needs no encoding, if it has the declared type and BSON can hold it."""
    kind, types = field.type.kind, set(map(type, column))
    present = column
    if NoneType in types and field.type.optional:
        types.remove(NoneType)
        present = [value for value in column if value is not None]
    if not types <= _TYPES[kind]:
        return _checked(field, [_as_base_type(field, value) for value in column])
    if kind is Kind.TEXT:
        "".join(present).encode()  # refuses lone surrogates
    elif float in types and not math.isfinite(sum(present)):
        if field.type.optional:
            column = list(map(plain, column))
        _finite(column)
    if int in types and not (INT64.start <= min(present) <= max(present) < INT64.stop):
        _finite(column)
    return column


def _as_base_type(field: Field, value: Any) -> Any:
    """An instance of a subclass, such as a `ByteSize`, as the type that it extends."""
    value, kind = plain(value), field.type.kind
    if type(value) in _TYPES[kind] or (value is None and field.type.optional):
        return value
    if kind is Kind.TIME and isinstance(value, datetime):
        return datetime.combine(value.date(), value.timetz())
    if kind is Kind.TEXT and isinstance(value, str):
        return str.encode(value).decode()  # str() of an enum's member would give its name
    for base in (int, float):
        if base in _TYPES[kind] and isinstance(value, base):
            return base(value)
    raise ValueError(
        f"it holds {'None or NaN' if value is None else type(value).__name__}, not {field.type}"
    )


def _refuse_compact_dates(rows: list[Any], field: Field) -> None:
    for row in rows:
        if isinstance(row, Mapping):
            check_not_compact_date(row.get(field.path, row.get(field.name)))


def _finite(value: Any, depth: int = 0) -> Any:
    """`value`, if every number in it is one that can be stored and summed."""
    if isinstance(value, list | dict):
        if depth > _DEEPEST:
            raise ValueError(f"it is nested over {_DEEPEST} levels deep")
        for item in value.values() if isinstance(value, dict) else value:
            _finite(item, depth + 1)
    elif isinstance(value, float | Decimal | Decimal128):
        number = from_stored(value)
        if not (math.isfinite(number) if isinstance(number, float) else number.is_finite()):
            raise ValueError(f"{value} is not a finite number")
    elif type(value) is int and value not in INT64:
        raise ValueError("a whole number must fit in 64 bits")
    return value


def _within_limits(source: Source, values: list[Any], summed: bool, kept: bool) -> list[Any]:
    kind = source.type.kind
    if kind is Kind.ANY:
        if summed and not set(map(type, values)) <= _NUMBERS:
            raise ValueError("it is not a number")
        if None in values and not source.type.optional:
            raise ValueError("it is None, and the field is not optional")
    if summed and max(map(abs, filter(None, values)), default=0) > LARGEST_SUMMAND:
        raise ValueError(f"a value that is summed must lie within ±{LARGEST_SUMMAND}")
    if kept and kind not in _FIXED_SIZE:
        sizes = (stored_size(value) for value in values if type(value) is not Decimal)
        if max(sizes, default=0) > MOST_VALUE_BYTES:
            raise ValueError(f"it takes over {MOST_VALUE_BYTES:,} bytes")
    return values


def _has_numpy(values: list[Any]) -> bool:
    """Pydantic reads NumPy's integers and times by way of a float, and silently loses digits."""
    if "numpy" not in sys.modules:
        return False
    for _ in range(_DEEPEST):
        types = set(map(type, values))
        if types == {dict}:
            values = list(chain.from_iterable(map(dict.values, values)))
        elif any(found.__module__ == "numpy" for found in types):
            return True
        elif any(issubclass(found, dict | list | tuple) for found in types):
            nested = [value for value in values if isinstance(value, dict | list | tuple)]
            values = [
                v for held in nested for v in (held.values() if isinstance(held, dict) else held)
            ]
        else:
            break
    return False


def cleaned(value: Any, depth: int = 0) -> Any:
    """Input with NaN as `None`, NumPy's scalars as Python's, and models open to validation."""
    if depth > _DEEPEST:
        return value
    value = plain(value)
    if isinstance(value, RootModel):
        return cleaned(value.root, depth + 1)
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        value = {stored_name(k, fields[k]) if k in fields else k: item for k, item in value}
    if isinstance(value, Mapping):
        return {name: cleaned(item, depth + 1) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(cleaned(item, depth + 1) for item in value)
    return value


def _field_at(model: type[BaseModel], location: Sequence[int | str]) -> str | None:
    """Pydantic's location as a dotted field name, without the union members that it tried."""
    for end in range(len(location), 0, -1):
        dotted = ".".join(map(str, location[:end]))
        try:
            return find_field(model, dotted).name
        except UnknownFieldError:
            continue
    return str(location[0]) if location else None

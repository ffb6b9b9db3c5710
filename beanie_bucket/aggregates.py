"""The algebra of computed fields.

A computed field is a few components and a function that finishes them. A component is one value
for each reading and one of three merges: sum, min or max. This module is their Python executor;
`commands` has the ones for updates and for `$group`. Nothing else knows what an average is.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property, reduce
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter

from beanie_bucket.codec import UNSTEADY, Codec, encode_plainly
from beanie_bucket.errors import ArgumentError, StorageError
from beanie_bucket.fields import NUMBERS, SCALARS, Field, Kind, Type, find_field, return_annotation
from beanie_bucket.values import DECIMAL, Doc, from_stored, order_all, plain

STATISTICS = ("stddev", "percentile", "increase", "time_weighted_avg")

_SUMMABLE = NUMBERS | {Kind.BOOL, Kind.DURATION}
_ORDERED = SCALARS - {Kind.ID}


@dataclass(frozen=True)
class Computed:
    """What a call to `computed.*` declares. One without a source is a decorator."""

    kind: str
    source: str | Callable[[Any], Any] | None
    version: int = 1
    quantile: float = 0.0

    def __call__(self, function: Any) -> "Computed":
        return dataclasses.replace(self, source=getattr(function, "__func__", function))


@dataclass(frozen=True)
class Source:
    """Where a reading's value comes from: a field, or a function of the reading."""

    field: Field | None
    function: Callable[[Any], Any] | None
    version: int
    type: Type = dataclasses.field(compare=False)
    on_server: bool = dataclasses.field(compare=False)
    """Whether the server can read the value from a stored reading."""

    @property
    def name(self) -> str:
        return self.field.name if self.field else getattr(self.function, "__name__", "function")

    def of_readings(self, readings: list[Any]) -> list[Any]:
        if self.field:
            values = [reduce(_attribute, self.field.name.split("."), r) for r in readings]
        else:
            assert self.function is not None
            values = list(map(self.function, readings))
            if not set(map(type, values)) <= {int, bool}:
                values = list(map(plain, values))
            values = self._results.validate_python(values)
        if set(map(type, values)) <= {float, int, bool, type(None)}:
            return values
        return list(map(from_stored, encode_plainly(values)))

    def of_documents(self, flats: Sequence[Doc]) -> list[Any]:
        """Raises `KeyError` if a document was stored before the field existed."""
        assert self.field is not None
        top, *inner = self.field.path.split(".")
        values = [flat[top] for flat in flats]
        for name in inner:
            values = [None if value is None else value[name] for value in values]
        if self.type.kind in (Kind.INT, Kind.FLOAT):
            return values
        return list(map(from_stored, values))

    @cached_property
    def _results(self) -> TypeAdapter[list[Any]]:
        annotation = self.type.annotation | None if self.type.optional else self.type.annotation
        config = ConfigDict(arbitrary_types_allowed=True)
        return TypeAdapter(list[annotation], config=config)  # type: ignore[valid-type]


def _attribute(owner: Any, name: str) -> Any:
    return owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)


def columns(
    codec: Codec, sources: Iterable[Source], documents: Sequence[Doc], key: Doc
) -> dict[Source, list[Any]]:
    """Each source's value for stored readings. `key` completes documents that lack it."""
    found = {}
    readings = None
    for source in sources:
        if source.on_server:
            try:
                found[source] = source.of_documents(documents)
                continue
            except KeyError:
                pass
        if readings is None:
            readings = codec.load([document | key for document in documents])
        try:
            found[source] = source.of_readings(readings)
        except Exception as error:
            raise StorageError(
                f"{source.name} failed on a stored reading: {error!r}. The function of a "
                "computed field must accept every reading, and return what it is annotated to."
            ) from error
    return found


@dataclass(frozen=True)
class Component:
    """`takes` says what each reading gives: its value, 1 if it has one, or the value *tagged*.

    A tagged value is `[time, *place, value]`, so that the least is the first and the greatest the
    last. `place` breaks ties in time; within one stored part there is none.
    """

    merge: Literal["sum", "min", "max"]
    source: Source | None
    takes: Literal["value", "one", "tagged"] = "value"

    def fold(self, values: Sequence[Any], times: Sequence[datetime], place: Sequence[Any]) -> Any:
        """The component over readings of one series, given in order. `None` if it is empty."""
        if self.source is None:
            return len(times)
        if self.takes == "tagged":
            indexes = range(len(values)) if self.merge == "min" else reversed(range(len(values)))
            return next(
                ([times[i], *place, values[i]] for i in indexes if values[i] is not None), None
            )
        if self.source.type.optional:
            values = [value for value in values if value is not None]
        if self.takes == "one":
            return len(values)
        if self.merge == "sum":
            return math.fsum(values) if self.source.type.kind is Kind.FLOAT else total(values)
        if not values:
            return None
        return min(values) if self.merge == "min" else max(values)

    def combine(self, earlier: Any, later: Any) -> Any:
        if earlier is None or later is None:
            return later if earlier is None else earlier
        if self.merge == "sum":
            return add(earlier, later)
        if self.takes == "tagged":
            in_order = order_all(earlier[:-1]) <= order_all(later[:-1])
        else:
            in_order = earlier <= later
        return earlier if in_order == (self.merge == "min") else later


READINGS = Component("sum", None, "one")


def add(left: Any, right: Any) -> Any:
    if type(left) is Decimal or type(right) is Decimal:
        return DECIMAL.add(Decimal(left), Decimal(right))
    return left + right


def total(values: Sequence[Any]) -> Any:
    types = set(map(type, values))
    if Decimal in types:
        return reduce(add, values, 0)
    return math.fsum(values) if float in types else sum(values)


@dataclass(frozen=True)
class Aggregate:
    """A computed field, checked against its reading model."""

    kind: str
    source: Source | None
    result: Type
    components: tuple[Component, ...]
    quantile: float = 0.0

    @property
    def is_statistic(self) -> bool:
        """Whether it is worked out from the readings in order, and has no components."""
        return self.kind in STATISTICS

    @property
    def is_amount(self) -> bool:
        """Whether it measures how much happened, so that a gap must not be filled with it."""
        return self.kind in ("sum", "count", "increase")

    @property
    def is_own_component(self) -> bool:
        """Whether it needs no finishing, and so is stored under its own name."""
        return self.kind in ("sum", "count", "min", "max")

    def finish(self, *parts: Sequence[Any]) -> Sequence[Any]:
        """The field's value in many rows, given a column for each component."""
        if self.kind == "avg":
            if self.result.kind is Kind.DECIMAL:
                return [DECIMAL.divide(Decimal(s), n) if n else None for s, n in zip(*parts)]
            return [float(s / n) if n else None for s, n in zip(*parts)]
        if self.kind in ("first", "last"):
            return [tagged and from_stored(tagged[-1]) for tagged in parts[0]]
        return parts[0]


def bind(computed: Computed, codec: Codec, *, optional: bool = True) -> Aggregate:
    """Check a computed field. `optional` is assumed of a function that does not say."""
    kind = computed.kind
    if computed.source is None:
        if kind == "count":
            return Aggregate(kind, None, Type.of(int), (READINGS,))
        raise ArgumentError(f"computed.{kind} needs the name of a field, or a function.")
    source = _source(computed, codec, optional)
    _check_kind(kind, source)
    count = Component("sum", source, "one") if source.type.optional else READINGS
    components = {
        "sum": (Component("sum", source),),
        "count": (count,),
        "min": (Component("min", source),),
        "max": (Component("max", source),),
        "avg": (Component("sum", source), count),
        "first": (Component("min", source, "tagged"),),
        "last": (Component("max", source, "tagged"),),
    }.get(kind, ())
    return Aggregate(kind, source, result_type(kind, source.type), components, computed.quantile)


def result_type(kind: str, source: Type) -> Type:
    result = source
    if kind == "count" or (kind in ("sum", "increase") and source.kind is Kind.BOOL):
        result = Type.of(int)
    elif kind in ("sum", "increase") and source.kind is Kind.INT:
        result = Type.of(int)  # the source may be a Literal, and its sum is not
    elif kind in ("avg", "percentile") and source.kind in (Kind.DECIMAL, Kind.DURATION):
        result = source
    elif kind in ("avg", "percentile", "stddev", "time_weighted_avg"):
        result = Type.of(float)
    return dataclasses.replace(result, optional=source.optional and kind not in ("sum", "count"))


def _source(computed: Computed, codec: Codec, optional: bool) -> Source:
    if isinstance(computed.source, str):
        field = find_field(codec.model, computed.source)
        on_server = not codec.has_own_encoder(field) and field.type.kind is not Kind.OTHER
        on_server &= all(default is not UNSTEADY for default in codec.defaults_along(field))
        if any(Type.of(owner).item for owner in field.owners[:-1]):
            raise ArgumentError(f"{field.name!r} is inside a list. Use a function of the reading.")
        return Source(field, None, 1, field.type, on_server)
    if inspect.isfunction(computed.source):
        try:
            inspect.signature(computed.source).bind(None)
        except TypeError as error:
            raise ArgumentError("its function must take the reading alone, no self.") from error
    returns = Type.of(return_annotation(computed.source))
    if returns.kind is Kind.ANY and not optional:
        returns = dataclasses.replace(returns, optional=False)
    return Source(None, computed.source, computed.version, returns, on_server=False)


def _check_kind(kind: str, source: Source) -> None:
    held = source.type.kind
    if kind == "count" and source.function and held is Kind.BOOL and not source.type.optional:
        raise ArgumentError(
            f"computed.count counts every result of {source.name} that is not None, False too. "
            "Use computed.sum to count the readings for which it is True."
        )
    if kind in ("count", "first", "last") or (held is Kind.ANY and source.function):
        return
    ordering = kind in ("min", "max")
    if held not in (_ORDERED if ordering else _SUMMABLE):
        raise ArgumentError(
            f"computed.{kind} needs {'values with an order' if ordering else 'numbers'}, but "
            f"{source.name!r} is {source.type}. Use another field, or a function of the reading."
        )

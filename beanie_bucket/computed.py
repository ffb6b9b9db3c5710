"""Computed fields.

Each takes the name of a reading field (dotted for nested models) or a pure function of one reading.
`None` is a missing value and is skipped. Over no values `sum` and `count` are 0, the rest `None`.

The first seven can be declared on a model, where they also decorate a static method. Give such a
function a new `version=` whenever its results change, so that stored values are recomputed. The
other four are for `summarize(fields=...)` only.
"""

from collections.abc import Callable as _Callable
from typing import Any as _Any
from typing import Protocol as _Protocol
from typing import overload as _overload

from beanie_bucket import aggregates as _aggregates
from beanie_bucket import errors as _errors

__all__ = [
    "avg",
    "count",
    "first",
    "increase",
    "last",
    "max",
    "min",
    "percentile",
    "stddev",
    "sum",
    "time_weighted_avg",
]


class _Declarable(_Protocol):
    @_overload
    def __call__(self, *, version: int) -> _Callable[[_Any], _Any]: ...
    @_overload
    def __call__(self, source: object = None, /, *, version: int = 1) -> _Any: ...


def _declare(kind: str, source: object, version: int = 1, quantile: float = 0.0) -> _Any:
    declared = _aggregates.Computed(kind, None, version, quantile)
    if source is None:
        return declared
    if isinstance(source, str):
        return _aggregates.Computed(kind, str(source), version, quantile)
    if callable(source):
        return declared(source)
    raise _errors.ArgumentError(f"computed.{kind} takes a field's name or a function: {source!r}.")


def _declarable(kind: str) -> _Declarable:
    def declare(source: object = None, /, *, version: int = 1) -> _Any:
        return _declare(kind, source, version)

    return declare


sum = _declarable("sum")
"""The total. Whole numbers and decimals are exact to 34 digits; `True` counts as 1."""

count = _declarable("count")
"""The number of values that are not `None`; with no argument, the number of readings."""

min = _declarable("min")
"""The least value."""

max = _declarable("max")
"""The greatest value."""

avg = _declarable("avg")
"""The mean of the values, never a mean of means."""

first = _declarable("first")
"""The earliest value: by timestamp, then by order of arrival."""

last = _declarable("last")
"""The latest value: by timestamp, then by order of arrival."""


def stddev(source: object, /) -> _Any:
    """The sample standard deviation; `None` for fewer than two values."""
    return _declare("stddev", source)


def percentile(source: object, quantile: float, /) -> _Any:
    """The exact `quantile`, from 0 to 1, interpolated linearly between the two nearest values."""
    if not (isinstance(quantile, int | float) and 0 <= quantile <= 1):
        raise _errors.ArgumentError(
            f"computed.percentile takes a quantile from 0 to 1, such as 0.95, not {quantile!r}."
        )
    return _declare("percentile", source, quantile=float(quantile))


def increase(source: object, /) -> _Any:
    """A counter's growth, where a drop is a reset to zero.

    Each step belongs to the later reading's window. The first step starts from the series'
    previous reading that passes the filters, even from before the range.
    """
    return _declare("increase", source)


def time_weighted_avg(source: object, /) -> _Any:
    """The mean over time, where each value holds until the series' next.

    A window starts with the previous value that passes the filters, even from before the range.
    The last value holds to the end of its window or of the range.
    """
    return _declare("time_weighted_avg", source)

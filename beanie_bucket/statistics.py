"""The computed fields that are worked out from each series' readings in order."""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from beanie_bucket.aggregates import Aggregate, add
from beanie_bucket.values import DECIMAL


class Cell(NamedTuple):
    """A summary in the making: its group, and the part of its window that is in the range."""

    group: tuple[Any, ...]
    start: datetime | None
    end: datetime | None


class Statistic:
    """Is fed one series after another, and keeps a state for each cell until it is taken."""

    looks_back = False

    def begin_series(self, previous: Any, group: tuple[Any, ...]) -> None:
        """`previous` is the series' last value before the range, or `None`, and `group` its."""

    def add(self, cell: Cell, time: datetime, value: Any) -> None:
        raise NotImplementedError

    def end_series(self) -> None:
        pass

    def take(self, cell: Cell) -> Any:
        raise NotImplementedError


def start(aggregate: Aggregate) -> Statistic:
    if aggregate.kind == "percentile":
        return _Percentile(aggregate.quantile)
    kinds = {"stddev": _Deviation, "increase": _Increase, "time_weighted_avg": _TimeWeighted}
    return kinds[aggregate.kind]()


@dataclass(slots=True)
class _Moments:
    origin: Any
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0


class _Deviation(Statistic):
    """Welford's method on distances from the first value, which keeps the digits of 1e9 ± 1."""

    def __init__(self) -> None:
        self._cells: dict[Cell, _Moments] = {}

    def add(self, cell: Cell, time: datetime, value: Any) -> None:
        if value is None:
            return
        moments = self._cells.get(cell) or self._cells.setdefault(cell, _Moments(value))
        distance = float(value - moments.origin)
        step = distance - moments.mean
        moments.count += 1
        moments.mean += step / moments.count
        moments.squares += step * (distance - moments.mean)

    def take(self, cell: Cell) -> float | None:
        moments = self._cells.pop(cell, None)
        if moments is None or moments.count < 2:
            return None
        return math.sqrt(moments.squares / (moments.count - 1))


class _Percentile(Statistic):
    def __init__(self, quantile: float) -> None:
        self._quantile = Decimal(repr(quantile))
        self._cells: dict[Cell, list[Any]] = defaultdict(list)

    def add(self, cell: Cell, time: datetime, value: Any) -> None:
        if value is not None:
            self._cells[cell].append(value)

    def take(self, cell: Cell) -> Any:
        values = self._cells.pop(cell, None)
        if not values:
            return None
        values.sort()
        below, share = DECIMAL.divmod(DECIMAL.multiply(self._quantile, len(values) - 1), 1)
        return interpolate(values[int(below)], values[int(below) + bool(share)], share)


def interpolate(low: Any, high: Any, share: Decimal) -> Any:
    if isinstance(low, Decimal):
        return DECIMAL.fma(DECIMAL.subtract(high, low), share, low)
    return low + (high - low) * float(share)


class _Increase(Statistic):
    looks_back = True

    def __init__(self) -> None:
        self._cells: dict[Cell, Any] = {}
        self._previous: Any = None

    def begin_series(self, previous: Any, group: tuple[Any, ...]) -> None:
        self._previous = previous

    def add(self, cell: Cell, time: datetime, value: Any) -> None:
        if value is None:
            return
        previous, self._previous = self._previous, value
        step = 0 if previous is None else value if value < previous else add(value, -previous)
        self._cells[cell] = add(self._cells.get(cell, 0), step)

    def take(self, cell: Cell) -> Any:
        return self._cells.pop(cell, None)


@dataclass(slots=True)
class _Area:
    origin: float
    last: float
    area: float = 0.0
    seconds: float = 0.0


class _TimeWeighted(Statistic):
    looks_back = True

    def __init__(self) -> None:
        self._cells: dict[Cell, _Area] = {}
        self.begin_series(None, ())

    def begin_series(self, previous: Any, group: tuple[Any, ...]) -> None:
        self._value = None if previous is None else float(previous)
        self._cell = Cell(group, None, None)
        self._since: datetime | None = None

    def add(self, cell: Cell, time: datetime, value: Any) -> None:
        if self._cell.start != cell.start:
            self._hold_until(self._cell.end)
            self._cell, self._since = cell._replace(group=self._cell.group), cell.start
        self._hold_until(time)
        if value is not None:
            self._value, self._cell, self._since = float(value), cell, time

    def end_series(self) -> None:
        self._hold_until(self._cell.end or self._since)

    def take(self, cell: Cell) -> float | None:
        found = self._cells.pop(cell, None)
        if found is None:
            return None
        return found.origin + found.area / found.seconds if found.seconds else found.last

    def _hold_until(self, time: datetime | None) -> None:
        if self._value is None or self._since is None or time is None:
            return
        found = self._cells.get(self._cell)
        if found is None:
            found = self._cells[self._cell] = _Area(self._value, self._value)
        seconds = (time - self._since).total_seconds()
        found.area += (self._value - found.origin) * seconds
        found.seconds += seconds
        found.last, self._since = self._value, time

"""Partial summaries, and the streams that carry them.

A partial is `(group, time, values)`: components over some readings of one group, all in the window
that holds `time`. A stream gives lists of partials, in order of group and then time. Rollups,
buckets and readings each make a stream, and streams merge.
"""

from bisect import bisect_left, bisect_right
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import groupby
from typing import Any

from beanie_bucket import statistics
from beanie_bucket.aggregates import Aggregate, Component, Source, columns
from beanie_bucket.errors import ArgumentError
from beanie_bucket.fields import Field
from beanie_bucket.instants import EARLIEST
from beanie_bucket.periods import Period
from beanie_bucket.selection import Selection
from beanie_bucket.spec import Key, Spec, sources_of
from beanie_bucket.statistics import Cell
from beanie_bucket.values import Doc, from_stored, order_all

Partial = tuple[tuple[Any, ...], datetime, Sequence[Any]]
Stream = AsyncGenerator[list[Partial], None]
Chunks = AsyncGenerator[list[Doc], None]
LookBack = Callable[[Key, Source], Awaitable[Doc | None]]


@dataclass(frozen=True)
class Grouping:
    """What a summary groups by and needs. The first component counts the readings."""

    by: tuple[Field, ...]
    period: Period | None
    components: tuple[Component, ...]
    statistics: tuple[Aggregate, ...] = ()
    """Their finished values follow the components in a partial."""

    def combine(self, earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
        return [c.combine(a, b) for c, a, b in zip(self.components, earlier, later)]


class StartOver(Exception):
    """A stream has found that it cannot go on exactly."""


def _position(partial: Partial) -> tuple[Any, ...]:
    return order_all(partial[0]), partial[1]


async def merged(streams: Sequence[Stream]) -> Stream:
    async with AsyncExitStack() as stack:
        waiting: dict[Stream, list[Partial]] = {
            await stack.enter_async_context(aclosing(stream)): [] for stream in streams
        }
        while len(waiting) > 1:
            for stream in list(waiting):
                while not waiting[stream]:
                    if (more := await anext(stream, None)) is None:
                        del waiting[stream]
                        break
                    waiting[stream] = more
            if len(waiting) > 1:
                # No stream can still give a partial before the earliest of their last ones.
                limit = min(_position(partials[-1]) for partials in waiting.values())
                ready = []
                for stream, partials in waiting.items():
                    cut = bisect_right(partials, limit, key=_position)
                    ready += partials[:cut]
                    waiting[stream] = partials[cut:]
                yield sorted(ready, key=_position)
        for stream, partials in waiting.items():
            yield partials
            async for partials in stream:
                yield partials


async def by_window(stream: Stream, grouping: Grouping) -> Stream:
    """Combine the partials of each group and window into one, whose time is the window's start."""
    period, combine = grouping.period, grouping.combine
    start, end = EARLIEST, EARLIEST if period else datetime.max
    window_of = period and lru_cache(1024)(period.window)  # each series has the same times
    rows: list[Partial] = []
    async with aclosing(stream):
        async for partials in stream:
            if len(rows) > 1:
                yield rows[:-1]
                rows = rows[-1:]
            for group, time, values in partials:
                if window_of and not start <= time < end:
                    start, end = window_of(time)
                elif rows and rows[-1][0] == group:
                    rows[-1] = (group, start, combine(rows[-1][2], values))
                    continue
                rows.append((group, start, values))
    yield rows


async def with_fallback(
    stream: Stream, fallback: Callable[[], Stream], grouping: Grouping
) -> Stream:
    """`stream` until it raises `StartOver`, then the rest from one over the same readings."""
    held: list[Partial] = []
    resume = None
    try:
        async with aclosing(stream):
            async for partials in stream:
                if held and partials:
                    # More partials may come for the last window, so it is not given out yet.
                    group, time, _ = held[-1]
                    start = grouping.period.window(time)[0] if grouping.period else datetime.min
                    resume = order_all(group), start
                    cut = bisect_left(held, resume, key=_position)
                    yield held[:cut]
                    held = held[cut:]
                held += partials
        yield held
    except StartOver:
        async with aclosing(fallback()) as rest:
            async for partials in rest:
                yield [p for p in partials if resume is None or _position(p) >= resume]


async def folded(
    spec: Spec,
    grouping: Grouping,
    selection: Selection,
    chunks: Chunks,
    look_back: LookBack | None = None,
) -> Stream:
    """Summarise flat readings in Python. They come by series, then time, then arrival."""
    fold = _Fold(spec, grouping, selection)
    streaming = grouping.by == tuple(spec.key)
    current = None
    async with aclosing(chunks):
        async for chunk in chunks:
            for key, flats in groupby(chunk, spec.key_of_flat):
                if key != current:
                    current = key
                    await fold.begin_series(key, look_back)
                try:
                    fold.add(key, list(flats))
                except (TypeError, ValueError) as error:  # from a function without a return type
                    raise ArgumentError(
                        f"A computed field cannot use what its function returned: {error}. "
                        "Annotate the function's return type."
                    ) from error
            if streaming:
                yield fold.take(keep_last=True)
    fold.end_series()
    yield sorted(fold.take(keep_last=False), key=_position)


class _Fold:
    def __init__(self, spec: Spec, grouping: Grouping, selection: Selection) -> None:
        self._spec, self._grouping, self._selection = spec, grouping, selection
        self._by = [Source(field, None, 1, field.type, on_server=True) for field in grouping.by]
        self._by_series = set(grouping.by) <= set(spec.key)
        self._sources = sources_of([*grouping.components, *grouping.statistics])
        self._statistics = [
            (a.source, statistics.start(a)) for a in grouping.statistics if a.source
        ]
        self._cells: dict[Cell, list[Any]] = {}

    async def begin_series(self, key: Key, look_back: LookBack | None) -> None:
        self.end_series()
        for source, statistic in self._statistics:
            flat = await look_back(key, source) if look_back and statistic.looks_back else None
            if flat is None:
                statistic.begin_series(None, ())
            else:
                (value,) = columns(self._spec.codec, [source], [flat], {})[source]
                statistic.begin_series(value, self._groups([flat])[0])

    def end_series(self) -> None:
        for _, statistic in self._statistics:
            statistic.end_series()

    def add(self, key: Key, flats: list[Doc]) -> None:
        times = [flat[self._spec.time] for flat in flats]
        values = columns(self._spec.codec, self._sources, flats, {})
        groups = self._groups(flats[:1]) * len(flats) if self._by_series else self._groups(flats)
        first = 0
        while first < len(flats):
            window = self._grouping.period.window(times[first]) if self._grouping.period else None
            span = self._selection.within(*window) if window else self._selection
            stop = bisect_left(times, window[1], first) if window else len(flats)
            for group, run in groupby(range(first, stop), groups.__getitem__):
                cut = slice(first, first := first + len(list(run)))
                self._add_run(Cell(group, span.start, span.end), key, times, values, cut)

    def take(self, *, keep_last: bool) -> list[Partial]:
        return [
            (
                cell.group,
                cell.start or EARLIEST,
                self._cells.pop(cell) + [statistic.take(cell) for _, statistic in self._statistics],
            )
            for cell in list(self._cells)[: -1 if keep_last else None]
        ]

    def _groups(self, flats: list[Doc]) -> list[tuple[Any, ...]]:
        codec = self._spec.codec
        found = []
        for source in self._by:
            try:
                found.append(source.of_documents(flats))
            except KeyError:
                values = columns(codec, [source], flats, {})[source]
                found.append([from_stored(codec.encode(value)) for value in values])
        return list(zip(*found)) or [()] * len(flats)

    def _add_run(
        self,
        cell: Cell,
        key: Key,
        times: list[datetime],
        values: dict[Source, list[Any]],
        cut: slice,
    ) -> None:
        times = times[cut]
        folds = [
            component.fold(values[component.source][cut] if component.source else (), times, key)
            for component in self._grouping.components
        ]
        earlier = self._cells.get(cell)
        self._cells[cell] = self._grouping.combine(earlier, folds) if earlier else folds
        for source, statistic in self._statistics:
            for time, value in zip(times, values[source][cut]):
                statistic.add(cell, time, value)

"""Bucket storage on mongomock-motor.

The mock lacks much of what our commands use, so this store fetches whole buckets, writes by merging
only, and summarises in Python. The stored documents and the answers are the same.
"""

import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import Any

from mongomock.aggregate import process_pipeline
from mongomock.filtering import filter_applies
from pymongo.errors import DuplicateKeyError

from beanie_bucket.commands import prefilter, readings, writes
from beanie_bucket.errors import ArgumentError, BucketError, UnsupportedError
from beanie_bucket.fields import Kind, Type, stored_fields, stored_name
from beanie_bucket.partials import Chunks, Grouping, Stream, folded
from beanie_bucket.results import Stats
from beanie_bucket.selection import Selection, all_of, paths_in
from beanie_bucket.spec import Key, Spec
from beanie_bucket.stores.base import Order, Server
from beanie_bucket.stores.bucket_editor import BucketEditor
from beanie_bucket.stores.bucket_reader import flats_in_order
from beanie_bucket.stores.bucket_writer import BucketWriter
from beanie_bucket.stores.buckets import BucketStore
from beanie_bucket.stores.driver import Driver, Session, our_errors
from beanie_bucket.stores.races import Racer
from beanie_bucket.values import Doc, from_stored, order_all, round_trip


class _Driver(Driver):
    async def batches(
        self, pipeline: list[Doc], size: int, session: Session = None, hint: str | None = None
    ) -> AsyncGenerator[list[Doc], None]:
        # The round trip makes dates naive whatever the mock's `tz_aware` is.
        with our_errors():
            if found := await self.raw.aggregate(pipeline, session=session).to_list(None):
                yield round_trip(found)

    async def command(self, command: Doc) -> Doc:
        raise UnsupportedError(f"The mock has no {next(iter(command))} command. Use a real server.")


class _Racer(Racer):
    async def attempt(
        self, attempts: Sequence[writes.Write], session: Session
    ) -> list[bool | BucketError]:
        verdicts: list[bool | BucketError] = []
        for condition, document, _ in attempts:
            try:
                if condition is None:
                    verdicts.append(bool(await self._driver.raw.insert_one(document)))
                else:
                    result = await self._driver.raw.update_one(condition, document)
                    verdicts.append(result.matched_count == 1)
            except DuplicateKeyError:
                verdicts.append(False)
        return verdicts

    async def hold(self, windows: Iterable[tuple[Key, datetime]], session: Session) -> None:
        """Nothing appends."""


class MockStore(BucketStore):
    def __init__(self, spec: Spec, driver: Driver, server: Server) -> None:
        super().__init__(spec, _Driver(driver.raw), server)

    def _assemble(self) -> None:
        racer = _Racer(self.spec, self.primary)
        self.writer = BucketWriter(self.spec, self.primary, racer, appends=False)
        self.editor = BucketEditor(self.spec, self.primary, racer)

    async def scan(
        self, selection: Selection, order: Order, session: Session, limit: int | None = None
    ) -> Chunks:
        spec = self.spec

        def window_of(bucket: Doc) -> Any:
            series = order_all(spec.key_of_bucket(bucket)) if order == "series" else []
            return series, bucket["start_date"]

        match = {
            "$match": prefilter.prefilter(
                spec, Selection(selection.series).within(selection.start, selection.end)
            )
        }
        newest_first = order == "newest"
        buckets = await self.driver.rows([match], session)
        buckets.sort(key=window_of, reverse=newest_first)
        for _, window in groupby(buckets, window_of):
            flats = flats_in_order(spec, list(window), newest_first=newest_first)
            if flats := [flats[place] for place in self._passing(selection, flats)]:
                yield flats

    async def count(self, selection: Selection, session: Session) -> int:
        return len(await self._all(selection, "oldest", session))

    async def latest(self, selection: Selection, session: Session) -> list[Doc]:
        flats = await self._all(selection, "oldest", session)
        return list({self.spec.key_of_flat(flat): flat for flat in flats}.values())

    async def streams(
        self, selection: Selection, grouping: Grouping, session: Session
    ) -> list[Stream]:
        return [folded(self.spec, grouping, selection, self.scan(selection, "series", session))]

    async def aggregate(
        self,
        selection: Selection,
        order: Order,
        limit: int | None,
        pipeline: list[Doc],
        session: Session,
    ) -> Chunks:
        flats = (await self._all(selection, order, session))[:limit]
        flats = [_comparable(self._completed(self.spec.codec.model, flat)) for flat in flats]
        database = self.driver.raw.database.delegate
        with our_errors():
            yield list(process_pipeline(flats, database, _comparable(pipeline), None))

    async def delete(self, selection: Selection, session: Session) -> int:
        async def find(buckets: list[Doc]) -> list[set[int] | None]:
            keys = [self.spec.flat_key(self.spec.key_of_bucket(bucket)) for bucket in buckets]
            flats = [[m | key for m in b["measurements"]] for b, key in zip(buckets, keys)]
            return [set(self._passing(selection, each)) for each in flats]

        match = prefilter.prefilter(self.spec, replace(selection, values=()))
        return await self.editor.delete(match, find, session)

    async def drop_rollups(self, session: Session = None) -> None:
        """There are none: they are only a cache."""

    async def refresh_rollups(self) -> int:
        return 0

    async def stats(self) -> Stats:
        raise UnsupportedError("The mock has no sizes to report. Use a real server for stats().")

    async def _all(self, selection: Selection, order: Order, session: Session) -> list[Doc]:
        return [flat async for chunk in self.scan(selection, order, session) for flat in chunk]

    def _passing(self, selection: Selection, flats: list[Doc]) -> list[int]:
        clauses = [*readings.range_clauses(self.spec, selection), *selection.values]
        condition, model = _comparable(all_of(clauses)), self.spec.codec.model
        if selection.values:
            flats = [_comparable(self._completed(model, flat)) for flat in flats]
        # On a server a path through a null is missing. The mock only sees that of an absent field.
        for path in {path for clause in selection.values for path in paths_in(clause)}:
            for flat in flats:
                _drop_null_parent(flat, path)
        try:
            with our_errors():
                return [i for i, flat in enumerate(flats) if filter_applies(condition, flat)]
        except re.error as error:
            raise ArgumentError(f"{error.pattern!r} is no regular expression: {error}.") from error

    def _completed(self, model: Any, stored: Doc) -> Doc:
        """With the defaults of fields that were added after it was stored."""
        completed = dict(stored)
        for name, info in stored_fields(model).items():
            name, held = stored_name(name, info), Type.of(info.annotation)
            if name not in stored:
                if (default := self.spec.codec.default(info)) is not None:
                    completed[name] = default
            elif held.kind is Kind.MODEL and isinstance(stored[name], dict):
                completed[name] = self._completed(held.annotation, stored[name])
        return completed


def _drop_null_parent(document: Any, path: str) -> None:
    parent, dot, inner = path.partition(".")
    if dot and isinstance(document, dict) and parent in document:
        if document[parent] is None:
            del document[parent]
        else:
            _drop_null_parent(document[parent], inner)


def _comparable(value: Any) -> Any:
    """The mock compares Python's decimals, but not BSON's."""
    if isinstance(value, dict):
        return {name: _comparable(item) for name, item in value.items()}
    return list(map(_comparable, value)) if isinstance(value, list) else from_stored(value)

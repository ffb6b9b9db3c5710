"""The store that keeps readings in bucket documents."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from pymongo import IndexModel

from beanie_bucket.batch import Delivery
from beanie_bucket.commands import indexes, prefilter, readings
from beanie_bucket.commands.expressions import cell_of
from beanie_bucket.errors import BucketError, StorageError
from beanie_bucket.instants import EARLIEST, LATEST
from beanie_bucket.partials import Chunks, Grouping, Stream
from beanie_bucket.periods import Grid
from beanie_bucket.results import Problem
from beanie_bucket.selection import NOTHING, Selection
from beanie_bucket.spec import Spec
from beanie_bucket.stores import bucket_reader
from beanie_bucket.stores.base import Order, Server, Store
from beanie_bucket.stores.bucket_editor import BucketEditor
from beanie_bucket.stores.bucket_writer import BucketWriter
from beanie_bucket.stores.components import of_components
from beanie_bucket.stores.driver import Driver, Session, code_of, in_transaction
from beanie_bucket.stores.races import Racer
from beanie_bucket.stores.rollups import Rollups
from beanie_bucket.values import Doc

_INDEX_NOT_FOUND = 27


class BucketStore(Store):
    storage = "buckets"
    most_reading_bytes = 15 * 2**20

    def __init__(self, spec: Spec, driver: Driver, server: Server) -> None:
        super().__init__(spec, driver, server)
        self._unique_index: str | None = None
        self._expiry_index: str | None = None
        self._assemble()

    def _assemble(self) -> None:
        racer = Racer(self.spec, self.primary)
        self.writer = BucketWriter(self.spec, self.primary, racer)
        self.editor = BucketEditor(self.spec, self.primary, racer)
        self.rollups = Rollups(self.spec, self.primary)

    async def inspect(self) -> None:
        existing = await self.primary.indexes()
        name, index = indexes.find_index(existing, indexes.unique_keys(self.spec)) or (None, {})
        partial = index.keys() & {"partialFilterExpression", "collation", "hidden"}
        self._unique_index = name if index.get("unique") and not partial else None
        self._expiry_index, index = indexes.find_index(existing, indexes.EXPIRY) or (None, {})
        seconds = index.get("expireAfterSeconds")
        self.expiry = None if seconds is None else timedelta(seconds=seconds)

    def indexes(self) -> list[IndexModel]:
        return indexes.for_buckets(self.spec)

    def owns(self, keys: Sequence[tuple[str, object]]) -> bool:
        expiring = self.expiry is not None and list(keys) == indexes.EXPIRY
        start = bool(self.spec.key) and list(keys) == indexes.START
        return expiring or start or list(keys) in (indexes.unique_keys(self.spec), indexes.MARKS)

    def hint(self, selection: Selection) -> str | None:
        return self._unique_index if prefilter.names_series(self.spec, selection) else None

    def check_writable(self) -> None:
        if self._unique_index is None:
            raise StorageError(
                f"The collection {self.driver.name!r} lacks its unique index, without which "
                "readings would be doubled in silence. Run init_beanie once without skip_indexes, "
                f"or call create_index({indexes.unique_keys(self.spec)}, unique=True)."
            )

    async def set_expiry(self) -> None:
        await self.inspect()
        declared = self.spec.expire_after
        if declared == self.expiry:
            return
        # Rollups remember buckets that the server has removed. The second drop is for a refresh
        # that began in between, and the first for a crash.
        await self.drop_rollups()
        seconds = declared and int(declared.total_seconds())
        if self._expiry_index and not (seconds and await self._change_expiry(seconds)):
            try:
                await self.primary.call("drop_index", self._expiry_index)
            except BucketError as error:
                if code_of(error) != _INDEX_NOT_FOUND:  # another worker was first
                    raise
        if seconds:
            index = IndexModel(indexes.EXPIRY, expireAfterSeconds=seconds)
            await self.inspect()
            if self.expiry is None:
                await self.primary.call("create_indexes", [index])
        await self.drop_rollups()
        await self.inspect()

    async def _change_expiry(self, seconds: int) -> bool:
        """In place, which spares a rebuild of the index. The role readWrite is not allowed to."""
        change = {"name": self._expiry_index, "expireAfterSeconds": seconds}
        try:
            await self.primary.command({"collMod": self.driver.name, "index": change})
        except BucketError:
            return False
        return True

    async def write(self, delivery: Delivery, indexes: Sequence[int]) -> None:
        self.check_writable()
        await self.writer.write(delivery, indexes, self._unique_index)

    def scan(
        self, selection: Selection, order: Order, session: Session, limit: int | None = None
    ) -> Chunks:
        return bucket_reader.scan(self, selection, order, session, limit)

    def readings(self, selection: Selection, *, ordered: bool = True) -> readings.Readings:
        return readings.from_buckets(self.spec, selection, ordered=ordered)

    async def latest(self, selection: Selection, session: Session) -> list[Doc]:
        return await bucket_reader.latest(self, selection, session)

    async def count(self, selection: Selection, session: Session) -> int:
        pipeline = readings.counting(self.spec, selection)
        rows = await self.driver.rows(pipeline, session, self.hint(selection))
        return int(rows[0]["count"]) if rows else 0

    async def extent(
        self, selection: Selection, session: Session
    ) -> tuple[datetime, datetime] | None:
        match = {"$match": prefilter.prefilter(self.spec, replace(selection, values=()))}
        edges = []
        for direction, edge in ((1, "start_date"), (-1, "end_date")):
            stages: list[Doc] = [
                {"$sort": {"start_date": direction}},
                {"$limit": 1},
                {"$project": {edge: 1}},
            ]
            rows = await self.driver.rows([match, *stages], session, self.hint(selection))
            edges += [row[edge] for row in rows]
        return (edges[0], edges[1]) if len(edges) == 2 else None

    async def streams(
        self, selection: Selection, grouping: Grouping, session: Session
    ) -> list[Stream]:
        spec, period = self.spec, grouping.period
        if (
            selection.values
            or not set(grouping.by) <= spec.key.keys()
            or not set(grouping.components) <= spec.slots.keys()
            or (period and period.length < spec.period.length)
        ):
            return await super().streams(selection, grouping, session)
        selection, grids = await self.gridded(selection, grouping, session)
        if selection.is_empty:
            return []
        whole, cut = self._split(selection, grouping, grids)

        def from_buckets(chosen: Selection) -> Stream:
            match, hint = prefilter.prefilter(spec, chosen), self.hint(chosen)
            return of_components(
                spec, self.driver, match, spec.period, grouping, grids, session, hint
            )

        streams: list[Stream] = []
        if spec.rollups and not whole.is_empty and not in_transaction(session):
            streams, left = await self.rollups.streams(whole, grouping, grids, from_buckets)
            if streams:
                whole = whole.in_buckets(prefilter.starting_within(left)) if left else NOTHING
        if not whole.is_empty:
            streams.append(from_buckets(whole))
        if cut:
            streams.append(self.of_readings(cut, grouping, grids, session))
        return streams

    def _split(
        self, selection: Selection, grouping: Grouping, grids: list[Grid]
    ) -> tuple[Selection, Selection | None]:
        """The buckets that lie wholly in the range and in one window, and the others.

        Only a bucket's window decides, so no concurrent write can move it from one to the other.
        """
        own, start, end = self.spec.period, selection.start, selection.end
        whole = selection.within(start and own.ceil(start), end and own.window(end)[0])
        edges = [
            own.window(t)[0] for t in (start, end) if t and not prefilter.is_edge(self.spec, t)
        ]
        cuts: list[Doc] = [{"start_date": {"$in": edges}}] if edges else []
        if grouping.period and not (own.divides(grouping.period) or own.fits(grids)):
            cells = [cell_of("$start_date", grids), cell_of({"$subtract": ["$end_date", 1]}, grids)]
            whole = whole.in_buckets({"$expr": {"$eq": cells}})
            cuts.append({"$expr": {"$ne": cells}})
        return whole, selection.in_buckets({"$or": cuts}) if cuts else None

    async def delete(self, selection: Selection, session: Session) -> int:
        self.check_acknowledged()

        async def find(buckets: list[Doc]) -> list[set[int] | None]:
            return await self.places(selection, buckets, session)

        return await self.editor.delete(prefilter.prefilter(self.spec, selection), find, session)

    async def places(
        self, selection: Selection, buckets: list[Doc], session: Session
    ) -> list[set[int] | None]:
        start, end, time = selection.start or EARLIEST, selection.end or LATEST, self.spec.time
        found: list[set[int] | None] = [
            {place for place, m in enumerate(bucket["measurements"]) if start <= m[time] < end}
            for bucket in buckets
        ]
        if not selection.values:
            return found
        pipeline = readings.places(self.spec, selection, [bucket["_id"] for bucket in buckets])
        passed = {row["_id"]: row for row in await self.primary.rows(pipeline, session)}
        for index, (bucket, in_range) in enumerate(zip(buckets, found)):
            row = passed.get(bucket["_id"], {"places": (), **bucket["_bucket"]})
            same = row["revision"] == bucket["_bucket"]["revision"]
            found[index] = set(row["places"]).intersection(in_range or ()) if same else None
        return found

    async def delete_all(self, session: Session) -> object:
        await self.drop_rollups(session)
        result = await self.primary.call("delete_many", {}, session=session)
        await self.drop_rollups(session)
        return result

    async def drop_rollups(self, session: Session = None) -> None:
        await self.rollups.drop(session)

    async def verify(self) -> list[Problem]:
        return await self.editor.verify()

    async def rebuild(self) -> int:
        self.check_acknowledged()
        return await self.editor.rebuild()

    async def refresh_rollups(self) -> int:
        self.check_acknowledged()
        await self.inspect()
        return await self.rollups.refresh(self.cutoff()) if self.spec.rollups else 0

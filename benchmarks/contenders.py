"""The same jobs, done with this library and in each way that a user might choose instead."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from beanie import Document, Granularity, TimeSeriesConfig, init_beanie
from pydantic import BaseModel

from beanie_bucket import BucketDocument, bucketed, computed
from benchmarks.workloads import Row

BATCH = 10_000
WINDOWS = {"1d": ("day", 1), "1h": ("hour", 1), "30m": ("minute", 30)}


class Reading(BaseModel):
    sensor_id: int
    timestamp: datetime
    temperature: float


def batches(rows: Iterable[Row], size: int = BATCH) -> Iterator[list[Row]]:
    remaining = iter(rows)
    while batch := list(islice(remaining, size)):
        yield batch


class Contender:
    """Each instance has a new collection of its own."""

    async def start(self, database: Any, name: str) -> Any:
        self.database, self.name, self.collection = database, name, database[name]
        await self.create()
        return self

    async def create(self) -> None:
        raise NotImplementedError

    async def count(self) -> int:
        return await self.collection.count_documents({})

    async def disk_bytes(self) -> int:
        await self.database.client.admin.command("fsync")
        sizes = await self.database.command("collStats", self.name)
        return int(sizes["storageSize"] + sizes["totalIndexSize"])


class Ours(Contender):
    def __init__(self, **options: Any) -> None:
        self.options = options

    async def create(self) -> None:
        @bucketed(granularity="1h", **self.options)
        class Temperatures(BucketDocument[Reading]):
            sensor_id: int
            total: float = computed.sum("temperature")
            mean: float = computed.avg("temperature")
            low: float = computed.min("temperature")
            high: float = computed.max("temperature")

            class Settings:
                name = self.name

        await init_beanie(database=self.database, document_models=[Temperatures])
        self.model = Temperatures

    async def count(self) -> int:
        return await self.model.find_readings().count()

    async def write_many(self, rows: Iterable[Row]) -> None:
        await self.model.record_many(rows)

    async def write_one(self, row: Row) -> None:
        await self.model.record(row)

    async def summarize(self, every: str, match: Row) -> list[Any]:
        return await self.model.find_readings(match).summarize(every).to_list()

    async def readings(self, sensor: int) -> list[Any]:
        return await self.model.find_readings({"sensor_id": sensor}).to_list()

    async def latest(self) -> list[Any]:
        return await self.model.find_readings().latest()


class PeerSummary(BaseModel):
    sensor_id: int
    start_date: datetime
    transaction_count: int
    total: float
    mean: float
    low: float
    high: float


class PlainBeanie(Contender):
    """The peer: a native time-series collection or, with `flat`, plain documents."""

    def __init__(self, *, flat: bool = False) -> None:
        self.flat = flat

    async def create(self) -> None:
        native = TimeSeriesConfig(
            time_field="timestamp", meta_field="sensor_id", granularity=Granularity.minutes
        )

        class Plain(Document):
            sensor_id: int
            timestamp: datetime
            temperature: float

            class Settings:
                name = self.name
                timeseries = None if self.flat else native
                indexes = [[("sensor_id", 1), ("timestamp", 1)]]

        await init_beanie(database=self.database, document_models=[Plain])
        self.model = Plain

    async def write_many(self, rows: Iterable[Row]) -> None:
        for batch in batches(rows):
            await self.model.insert_many([self.model(**row) for row in batch], ordered=False)

    async def write_one(self, row: Row) -> None:
        await self.model(**row).insert()

    async def summarize(self, every: str, match: Row) -> list[Any]:
        unit, size = WINDOWS[every]
        start = {"$dateTrunc": {"date": "$timestamp", "unit": unit, "binSize": size}}
        group = {
            "_id": {"sensor_id": "$sensor_id", "start_date": start},
            "transaction_count": {"$sum": 1},
            "total": {"$sum": "$temperature"},
            "mean": {"$avg": "$temperature"},
            "low": {"$min": "$temperature"},
            "high": {"$max": "$temperature"},
        }
        pipeline = [
            {"$group": group},
            {"$sort": {"_id": 1}},
            {"$set": {"sensor_id": "$_id.sensor_id", "start_date": "$_id.start_date"}},
        ]
        return await self.model.find(match).aggregate(pipeline, PeerSummary).to_list()

    async def readings(self, sensor: int) -> list[Any]:
        return await self.model.find({"sensor_id": sensor}).sort("timestamp").to_list()

    async def latest(self) -> list[Any]:
        first = {name: {"$first": f"${name}"} for name in ("timestamp", "temperature")}
        pipeline = [
            {"$sort": {"sensor_id": -1, "timestamp": -1}},
            {"$group": {"_id": "$sensor_id", **first}},
            {"$set": {"sensor_id": "$_id"}},
            {"$sort": {"sensor_id": 1}},
        ]
        return await self.model.aggregate(pipeline, Reading).to_list()


class Textbook(Contender):
    """The bucket pattern as it is usually shown: an upsert for each reading, and no guard."""

    async def create(self) -> None:
        await self.collection.create_index([("sensor_id", 1), ("start_date", 1)])

    async def count(self) -> int:
        return sum([len(bucket["measurements"]) async for bucket in self.collection.find()])

    async def write_one(self, row: Row) -> None:
        reading = Reading(**row)
        value, start = reading.temperature, reading.timestamp.replace(minute=0, second=0)
        update = {
            "$push": {"measurements": {"timestamp": reading.timestamp, "temperature": value}},
            "$inc": {"transaction_count": 1, "total": value},
            "$min": {"low": value},
            "$max": {"high": value},
            "$setOnInsert": {"end_date": start + timedelta(hours=1)},
        }
        window = {"sensor_id": reading.sensor_id, "start_date": start}
        await self.collection.update_one(window, update, upsert=True)


class RawDriver(Contender):
    """PyMongo into a native collection, with no validation and no check for repeats."""

    async def create(self) -> None:
        native = {"timeField": "timestamp", "metaField": "sensor_id", "granularity": "minutes"}
        await self.database.create_collection(self.name, timeseries=native)

    async def write_many(self, rows: Iterable[Row]) -> None:
        for batch in batches(rows):
            await self.collection.insert_many(map(dict, batch), ordered=False)

    async def write_one(self, row: Row) -> None:
        await self.collection.insert_one(dict(row))

"""What a release has stored must open in every later one. These dumps and this model are fixed."""

from datetime import datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest
from bson import json_util
from pydantic import BaseModel

from beanie_bucket import BucketDocument, RecordResult, bucketed, computed

GOLDEN = Path(__file__).parents[1] / "golden"
METER = UUID(int=7)


class Sample(BaseModel):
    site: str
    meter: UUID
    at: datetime
    watts: float
    price: Decimal | None = None


def declare(storage):
    @bucketed(
        "1h",
        key=("site", "meter"),
        time_field="at",
        tz="Asia/Kolkata",
        storage=storage,
        max_readings=2,
        keep_offset=True,
        rollups=["1d"] if storage == "buckets" else [],
    )
    class Golden(BucketDocument[Sample]):
        site: str
        meter: UUID
        total: float = computed.sum("watts")
        low: float = computed.min("watts")
        opening: float = computed.first("watts")
        mean_price: Decimal | None = computed.avg("price")

        @computed.sum
        @staticmethod
        def overloads(sample: Sample) -> int:
            return int(sample.watts > 2)

        class Settings:
            name = "golden"

    return Golden


def sample(time, watts, price=None):
    return Sample(site="a", meter=METER, at=f"2024-01-01T{time}", watts=watts, price=price)


STORED = [
    sample("10:00+05:30", 2, "0.1"),
    sample("10:00+05:30", 1),
    sample("05:00Z", 3, "0.2"),
    sample("12:00+05:30", 4),
]


@pytest.mark.parametrize("storage", ["buckets", "timeseries"])
async def test_format_version_1_opens_and_takes_more(site, storage):
    for name, dump in json_util.loads((GOLDEN / f"v1-{storage}.json").read_text()).items():
        await site.database.command({"create": name, **dump["options"]})
        await site.database.command("createIndexes", name, indexes=dump["indexes"])
        await site.database[name].insert_many(dump["documents"])
    model = await site.start(declare(storage))

    async def day():
        (row,) = await model.find_readings().summarize("1d").to_list()
        return row.transaction_count, row.total, row.low, row.opening, row.mean_price, row.overloads

    found = await model.find_readings().to_list()
    assert [each.model_dump_json() for each in found] == [each.model_dump_json() for each in STORED]
    assert await day() == (4, 10, 1, 2, Decimal("0.15"), 2)
    assert (await model.rebuild(), await model.refresh_rollups()) == (0, 0)
    more = [sample("12:01+05:30", 5), sample("10:10+05:30", -1, "0.6")]
    assert await model.record_many(STORED + more) == RecordResult(inserted=2, duplicates=4)
    assert await day() == (6, 14, -1, 2, Decimal("0.3"), 3)
    assert (await model.verify()).ok

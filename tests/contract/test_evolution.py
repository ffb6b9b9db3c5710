"""An old and a new version of a model share a collection, as during a rolling deploy."""

from datetime import datetime

import pytest
from pydantic import BaseModel, Field

from beanie_bucket import BucketDocument, BucketError, RecordResult, bucketed, computed
from tests.backends import BUCKET_READS, CORRECTIONS
from tests.support import at


class OldPower(BaseModel, extra="forbid"):
    volts: float


class NewPower(BaseModel):
    volts: float
    phases: int = Field(default_factory=lambda: 3)


class OldReading(BaseModel, extra="forbid"):
    sensor_id: int
    timestamp: datetime
    value: float
    power: OldPower


class NewReading(OldReading):
    power: NewPower
    battery: int | None = 100


def row(minute, value, **more):
    return {"sensor_id": 1, "timestamp": at(minute), "value": value, "power": {"volts": 1}} | more


@pytest.fixture
async def versions(anywhere):
    @bucketed("1h", storage=anywhere.storage)
    class Old(BucketDocument[OldReading]):
        sensor_id: int
        extreme: float = computed.min("value")
        dropped: float = computed.sum("value")

        @computed.sum
        @staticmethod
        def alarms(reading) -> int:
            return int(reading.value > 1)

        class Settings:
            name = "shared"

    @bucketed("1h", storage=anywhere.storage)
    class New(BucketDocument[NewReading]):
        sensor_id: int
        extreme: float = computed.max("value")
        charge: float | None = computed.avg("battery")
        phases: int = computed.sum("power.phases")

        @computed.sum(version=2)
        @staticmethod
        def alarms(reading) -> int:
            return int(reading.value > 3)

        class Settings:
            name = "shared"

    await anywhere.start(Old, New)
    await Old.record_many([row(0, 1), row(60, 5)])
    await New.record_many([row(1, 2, battery=40), row(120, 6, battery=None)])
    await Old.record(row(2, 3))
    await New.record(row(61, 4, power={"volts": 1, "phases": 1}))
    return Old, New


async def answers(model, every, *names):
    rows = await model.find_readings().summarize(every).to_list()
    return [tuple(getattr(row, name) for name in names) for row in rows]


@pytest.mark.parametrize("every", ["1h", "30m"], ids=["components", "readings"])
async def test_each_version_gets_its_own_answers(versions, every):
    old, new = versions
    assert await answers(old, every, "extreme", "dropped", "alarms") == [
        *((1, 6, 2), (4, 9, 2), (6, 6, 1))
    ]
    assert await answers(new, every, "extreme", "charge", "phases", "alarms") == [
        *((3, 80, 9, 0), (5, 100, 4, 2), (6, None, 3, 1))
    ]
    assert (await old.verify()).ok
    assert (await new.verify()).ok


async def test_filters_and_groups_see_the_default_of_a_field_added_later(versions):
    _, new = versions
    query = new.find_readings()
    assert await query.find(new.reading.battery == 100).count() == 4
    assert await query.find({"battery": {"$not": {"$lt": 50}}}).count() == 5
    assert await query.find(new.reading.power.phases == 3).count() == 5
    assert await query.find(new.reading.value >= 3).count() == 4
    rows = await query.summarize(by="battery").to_list()
    assert [(r.battery, r.transaction_count) for r in rows] == [(None, 1), (40, 1), (100, 4)]


async def test_a_replay_by_either_version_is_a_repeat(versions):
    old, new = versions
    assert await new.record(row(0, 1)) == RecordResult(duplicates=1)
    assert await old.record(row(1, 2)) == RecordResult(duplicates=1)


async def test_old_code_erases_nothing(anywhere, versions):
    old, new = versions
    await old.record(row(0.5, 9))
    with anywhere.needing(CORRECTIONS):
        await old.record_many([row(1, 7), row(61, 7)], on_duplicate="keep_last")
    readings = await new.find_readings().to_list()
    assert [each.battery for each in readings] == [100, 100, 40, 100, 100, 100, None]
    assert [each.power.phases for each in readings] == [3, 3, 3, 3, 3, 1, 3]


async def test_rebuild_lets_find_use_a_new_field(anywhere, versions):
    _, new = versions
    with anywhere.needing(BUCKET_READS):
        assert [b.extreme for b in await new.find_all().sort("start_date").to_list()] == [3, 5, 6]
        assert await new.rebuild() == 1
        assert await new.find(new.phases == 9).count() == 1
    assert await new.rebuild() == 0


async def test_a_new_field_without_a_default_is_explained(anywhere, versions):
    class Stricter(OldReading):
        serial: str

    @bucketed("1h", storage=anywhere.storage)
    class Newest(BucketDocument[Stricter]):
        sensor_id: int

        class Settings:
            name = "shared"

    await anywhere.start(Newest)
    with pytest.raises(BucketError, match=r"serial.*needs a default"):
        await Newest.find_readings().to_list()

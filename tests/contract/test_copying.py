from datetime import datetime

import pytest
from beanie import Document
from pydantic import Field

from beanie_bucket import BucketError, RecordResult
from tests.support import at, reading

SENT = [reading(m * 30, m, sensor) for m in range(5) for sensor in (1, 2)]


def naive(minutes):
    return at(minutes).replace(tzinfo=None)


async def test_a_flat_collection_is_copied_and_left_alone(anywhere):
    model, source = await anywhere.model(tz="Europe/Berlin"), anywhere.database["flat"]
    await source.insert_many([each.model_dump() for each in SENT])
    before, progress = await source.find().to_list(None), []
    assert await model.copy_from(source, on_progress=progress.append) == RecordResult(inserted=10)
    assert progress[-1] == RecordResult(inserted=10)
    assert await model.copy_from(source) == RecordResult(duplicates=10)
    assert await model.find_readings().to_list() == SENT
    assert await source.find().to_list(None) == before


async def test_a_beanie_document_brings_its_aliases_and_defaults(anywhere):
    class Flat(Document):
        sensor_id: int = Field(alias="s")
        timestamp: datetime
        temperature: float = 7

    await anywhere.start(Flat)
    await anywhere.database["Flat"].insert_one({"s": 3, "timestamp": at(0)})
    model = await anywhere.model()
    await model.copy_from(Flat)
    assert await model.find_readings().to_list() == [reading(0, 7, sensor=3)]


@pytest.mark.parametrize("array", ["measurements", "samples"])
async def test_buckets_made_by_hand_go_by_each_readings_own_time(anywhere, array):
    def bucket(end, *minutes):
        held = [{"timestamp": naive(m), "temperature": m} for m in minutes]
        return {"sensor_id": 1, "start_date": naive(0), "end_date": naive(end), array: held}

    source = anywhere.database["by_hand"]
    await source.insert_many(
        [bucket(60 - 1 / 60, 0, 59), bucket(60, 30, 60), bucket(60, 30, 60), bucket(60)]
    )
    model = await anywhere.model()
    assert await model.copy_from(source) == RecordResult(inserted=4, duplicates=2)
    rows = await model.find_readings().summarize("1h").to_list()
    assert [(row.start_date, row.total) for row in rows] == [(at(0), 89), (at(60), 60)]


async def test_a_buckets_own_summary_does_not_fill_a_missing_value(anywhere):
    held = [
        {"timestamp": at(0), "temperature": 1, "humidity": 5},
        {"timestamp": at(1), "temperature": 2},
    ]
    source, model = anywhere.database["by_hand"], await anywhere.model()
    await source.insert_one({"sensor_id": 1, "humidity": 5, "measurements": held})
    await model.copy_from(source)
    assert [each.humidity for each in await model.find_readings().to_list()] == [5, None]


async def test_models_copy_in_both_directions_with_offsets_and_ties(anywhere):
    sent = [reading("2024-01-01T09:00:00+09:00", value) for value in (3, 1, 2)]
    options = {"storage": "buckets", "keep_offset": True, "max_readings": 1}
    buckets = await anywhere.model(name="a", **options)
    for each in sent:
        await buckets.record(each)
    there = await anywhere.model(name="b", granularity="1d", keep_offset=True)
    back, raw, parts = [await anywhere.model(name=name, **options) for name in "cde"]
    await parts.copy_from(anywhere.database["a"])
    await there.copy_from(buckets)
    await back.copy_from(there)
    await raw.copy_from(anywhere.database["b"])
    for model in (there, back, raw, parts):
        found = await model.find_readings().to_list()
        assert found == sent
        assert found[0].timestamp.isoformat() == "2024-01-01T09:00:00+09:00"


async def test_a_source_document_that_does_not_validate_is_named(anywhere):
    model, source = await anywhere.model(), anywhere.database["flat"]
    good = [each.model_dump() | {"_id": number} for number, each in enumerate(SENT)]
    await source.insert_many([*good, good[0] | {"_id": 77, "temperature": "warm"}])
    with pytest.raises(BucketError, match=r"_id 77 .*temperature") as caught:
        await model.copy_from(source)
    assert caught.value.result == RecordResult(inserted=10)


async def test_what_cannot_be_copied_safely_is_refused(anywhere):
    source = await anywhere.model(*SENT, name="source")
    keeps_all = await anywhere.model(on_duplicate="keep_all")
    assert (await keeps_all.copy_from(source)).inserted == 10
    with pytest.raises(BucketError, match="needs it empty"):
        await keeps_all.copy_from(source)
    with pytest.raises(BucketError, match="its own collection"):
        await source.copy_from(anywhere.database["source"])
    with pytest.raises(BucketError, match="use record_many"):
        await source.copy_from(SENT)

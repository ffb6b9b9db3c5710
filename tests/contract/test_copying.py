from datetime import datetime

import pytest
from beanie import Document
from pydantic import AliasPath, BaseModel, Field, create_model
from pymongo import MongoClient

from beanie_bucket import BucketDocument, BucketError, RecordResult, bucketed, computed
from tests.support import Reading, at, reading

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


HELD = [{"timestamp": at(m), "temperature": m} for m in range(3)]


@pytest.mark.parametrize(
    "bucket",
    [
        {"start_date": at(0), "tags": [], "measurements": HELD},
        {"start_date": at(0), "tags": [], "samples": HELD},
        {"peaks": [{"temperature": 2}], "measurements": HELD},
        {"events": [{"timestamp": at(0), "text": "on"}], "samples": HELD},
        {"timestamp": at(0), "samples": HELD},
        {"timestamp": at(0), "measurements": HELD},
        {"measurements": [], "samples": HELD},
    ],
    ids=["tags", "tags, other name", "peaks", "events", "own time", "own time, usual name", "both"],
)
async def test_the_list_of_readings_is_told_from_a_buckets_other_fields(anywhere, bucket):
    emptied = {name: [] if value is HELD else value for name, value in bucket.items()}
    source, model = anywhere.database["by_hand"], await anywhere.model()
    emptied = {name: value for name, value in emptied.items() if name not in ("peaks", "events")}
    await source.insert_many([{"sensor_id": 1} | each for each in (*[emptied] * 30, bucket)])
    assert await model.copy_from(source) == RecordResult(inserted=3)
    assert await model.find_readings().to_list() == [reading(m, m) for m in range(3)]


async def test_a_flat_document_with_lists_is_one_reading(anywhere):
    source, model = anywhere.database["flat"], await anywhere.model()
    lists = {"measurements": [], "notes": [{"timestamp": at(9), "text": "checked"}]}
    await source.insert_one(reading(0).model_dump() | lists)
    await model.copy_from(source)
    assert await model.find_readings().to_list() == [reading(0)]


@pytest.mark.parametrize(
    ("bucket", "message"),
    [
        ({"peaks": HELD[2:], "samples": HELD}, "its list 'peaks' or its list 'samples'"),
        ({"late": HELD[2:], "measurements": HELD}, "its list 'late' or its list 'measurements'"),
        (HELD[0] | {"samples": HELD}, "its list 'samples' or the document itself"),
        ({"start_date": at(0), "tags": [], "samples": [{"t": at(0)}]}, "timestamp"),
        (HELD[0] | {"measurements": HELD}, "its list 'measurements' or the document itself"),
        (HELD[0] | {"measurements": [{"t": at(0)}]}, "or the document itself"),
        ({"timestamp": at(0), "samples": [{"t": at(0), "temperature": 1}]}, "timestamp"),
        ({"timestamp": at(0), "samples": [{"timestamp": at(0), "t": 1}]}, "or the document itself"),
    ],
)
async def test_a_document_whose_readings_are_in_doubt_is_named(anywhere, bucket, message):
    source, model = anywhere.database["by_hand"], await anywhere.model()
    await source.insert_one({"_id": 7, "sensor_id": 1} | bucket)
    with pytest.raises(BucketError, match=f"^The source document with _id 7 .*{message}"):
        await model.copy_from(source)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"timestamp": at(9)}, "no list 'measurements'"),
        ({"humidity": 5, "measurements": [HELD[0] | {"humidity": 5}]}, "may be a summary"),
    ],
)
async def test_a_bucket_that_contradicts_an_earlier_one_is_named(anywhere, second, message):
    source, model = anywhere.database["by_hand"], await anywhere.model()
    first = {"humidity": 0, "measurements": HELD}
    await source.insert_many(
        [{"_id": n, "sensor_id": 1} | b for n, b in enumerate([first, second])]
    )
    with pytest.raises(BucketError, match=f"_id 1 .*{message}"):
        await model.copy_from(source)


async def test_a_beanie_bucket_brings_its_items_aliases_and_defaults(anywhere):
    class Item(BaseModel):
        timestamp: datetime = Field(alias="t")
        degrees: float = Field(7, alias="temperature")
        humidity: int | None = Field(None, alias="h")

    class ByHand(Document):
        sensor_id: int
        humidity: int = 0
        items: list[Item]

    await anywhere.start(ByHand)
    items = [{"t": at(0), "h": 40}, {"t": at(1), "temperature": 8}]
    await anywhere.database["ByHand"].insert_one({"sensor_id": 1, "items": items})
    model = await anywhere.model()
    await model.copy_from(ByHand)
    assert await model.find_readings().to_list() == [reading(0, 7, humidity=40), reading(1, 8)]


async def test_a_computed_field_is_not_copied_into_readings_that_lack_its_namesake(anywhere):
    class Pulsed(Reading):
        pulses: int = 1

    @bucketed("1h")
    class Source(BucketDocument[Pulsed]):
        sensor_id: int
        pulses: int = computed.sum("pulses")

    @bucketed("1d", storage=anywhere.storage)
    class Target(BucketDocument[Pulsed]):
        sensor_id: int

    await anywhere.model(reading(0), reading(1), name="Source", storage="buckets")
    await anywhere.start(Source, Target)
    assert await Source.rebuild() == 1
    await Target.copy_from(anywhere.database["Source"])
    assert [each.pulses for each in await Target.find_readings().to_list()] == [1, 1]


async def test_another_models_fields_match_by_name_or_alias(anywhere):
    class Short(BaseModel):
        sensor_id: int
        timestamp: datetime
        hum: int = Field(alias="h")
        temperature: float = Field(alias="t")
        battery: int = 100

    class Long(Reading, extra="forbid"):
        humidity: int | None = Field(None, alias="h")

    @bucketed("1h")
    class Source(BucketDocument[Short]):
        sensor_id: int

    @bucketed("1d", storage=anywhere.storage)
    class Target(BucketDocument[Long]):
        sensor_id: int

    await anywhere.start(Source, Target)
    await Source.record({"sensor_id": 1, "timestamp": at(0), "h": 50, "t": 7})
    await Target.copy_from(Source)
    (copied,) = await Target.find_readings().to_list()
    assert (copied.humidity, copied.temperature) == (50, 7)


class Lenient(BaseModel):
    sensor_id: int
    timestamp: datetime = Field(default_factory=datetime.now)
    temperature: float | None = Field(None, validation_alias=AliasPath("payload", "temp"))


@pytest.fixture
async def lenient(anywhere):
    @bucketed("1h", storage=anywhere.storage)
    class Target(BucketDocument[Lenient]):
        sensor_id: int

    return await anywhere.start(Target)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"ts": at(0), "temperature": 1}, "has no 'timestamp'"),
        ({"timestamp": at(0), "samples": [{"t": at(0), "temp": 1}]}, "any of"),
        ({"timestamp": at(0), "values": {"0": {"temperature": 1}}}, "any of"),
        ({"measurements": [{"timestamp": at(0), "temp": 1}]}, "any of"),
        ({"temperature": 5, "measurements": [{"timestamp": at(0), "temp": 1}]}, "any of"),
    ],
)
async def test_a_reading_is_never_made_up_of_defaults(anywhere, lenient, document, message):
    await anywhere.database["old"].insert_one({"_id": 7, "sensor_id": 1} | document)
    with pytest.raises(BucketError, match=f"_id 7 .*{message}"):
        await lenient.copy_from(anywhere.database["old"])
    assert await lenient.find_readings().count() == 0


async def test_a_value_is_found_along_an_alias_path(anywhere, lenient):
    documents = [{"timestamp": at(0)}, {"timestamp": at(1), "payload": {"temp": 21.5}}]
    await anywhere.database["old"].insert_many([{"sensor_id": 1} | each for each in documents])
    await lenient.copy_from(anywhere.database["old"])
    assert [each.temperature for each in await lenient.find_readings().to_list()] == [None, 21.5]


@pytest.mark.parametrize("value", ["temperature", "degrees"])
async def test_another_models_time_may_have_any_name_but_not_its_values(anywhere, lenient, value):
    old = create_model("Old", sensor_id=int, ts=datetime, **{value: float})

    @bucketed("1h", time_field="ts")
    class Source(BucketDocument[old]):
        sensor_id: int

    await anywhere.start(Source)
    await Source.record({"sensor_id": 1, "ts": at(5), value: 3})
    if value == "degrees":
        with pytest.raises(BucketError, match=r"^The readings of Source have none of"):
            await lenient.copy_from(Source)
        return
    await lenient.copy_from(Source)
    (copied,) = await lenient.find_readings().to_list()
    assert (copied.timestamp, copied.temperature) == (at(5), 3)


async def test_a_meta_field_that_the_reading_has_is_not_taken_for_the_key(site):
    native = {"timeField": "timestamp", "metaField": "humidity"}
    source = await site.database.create_collection("old", timeseries=native)
    await source.insert_one({"humidity": 40, "sensor": 1, "timestamp": at(0), "temperature": 1})
    with pytest.raises(BucketError, match="sensor_id: Field required"):
        await (await site.model()).copy_from(source)


async def test_a_view_can_reshape_the_source(site):
    await site.database["old"].insert_one({"device": 1, "peaks": HELD[2:], "samples": HELD})
    kept = {"$project": {"_id": 0, "sensor_id": "$device", "samples": 1}}
    await site.database.command({"create": "view", "viewOn": "old", "pipeline": [kept]})
    assert await (await site.model()).copy_from(site.database["view"]) == RecordResult(inserted=3)


async def test_a_view_can_add_a_field_to_another_models_buckets(site):
    await site.model(reading(0), name="old")
    stages = [{"$addFields": {"humidity": 9}}, {"$project": {"measurements.humidity": 0}}]
    await site.database.command({"create": "view", "viewOn": "old", "pipeline": stages})
    model = await site.model()
    await model.copy_from(site.database["view"])
    assert await model.find_readings().to_list() == [reading(0, humidity=9)]


async def test_a_buckets_own_summary_does_not_fill_a_missing_value(anywhere):
    held = [
        {"timestamp": at(0), "temperature": 1, "humidity": 5},
        {"timestamp": at(1), "temperature": 2},
    ]
    source, model = anywhere.database["by_hand"], await anywhere.model()
    await source.insert_one({"sensor_id": 1, "humidity": 5, "measurements": held})
    await source.insert_one({"sensor_id": 1, "humidity": 0, "measurements": HELD[2:]})
    await model.copy_from(source)
    assert [each.humidity for each in await model.find_readings().to_list()] == [5, None, None]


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


async def test_what_cannot_be_copied_safely_is_refused(anywhere, uri):
    source = await anywhere.model(*SENT, name="source")
    keeps_all = await anywhere.model(on_duplicate="keep_all")
    assert (await keeps_all.copy_from(source)).inserted == 10
    with pytest.raises(BucketError, match="needs it empty"):
        await keeps_all.copy_from(source)
    with pytest.raises(BucketError, match="its own collection"):
        await source.copy_from(anywhere.database["source"])
    with pytest.raises(BucketError, match="use record_many"):
        await source.copy_from(SENT)
    with (
        MongoClient(uri, connect=False) as blocking,
        pytest.raises(BucketError, match="async client"),
    ):
        await source.copy_from(blocking["any"]["flat"])

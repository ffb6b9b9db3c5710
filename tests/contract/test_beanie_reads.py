import pytest
from beanie import BulkWriter, Document
from beanie.operators import In, Not, Or, Set
from pydantic import BaseModel

from beanie_bucket import BucketError
from tests.backends import BUCKET_READS
from tests.support import at, reading


@pytest.fixture
async def model(anywhere):
    return await anywhere.model(reading(0, 10), reading(1, 30), reading(60, 40, humidity=5))


async def test_reads_show_buckets_with_finished_fields(anywhere, model):
    with anywhere.needing(BUCKET_READS):
        first, second = await model.find_all(lazy_parse=True).sort(+model.total).to_list()
        assert (first.start_date, first.end_date, first.part) == (at(0), at(60), 0)
        assert (first.transaction_count, first.mean, first.opening, first.closing) == (
            2,
            20,
            10,
            30,
        )
        assert (first.driest, first.mean_humidity, second.mean_humidity) == (None, None, 5)
        assert first.measurements == [reading(0, 10), reading(1, 30)]
        assert "_bucket" not in first.model_dump_json(by_alias=True)
        assert (await model.get(second.id)).mean == 40
        assert await model.find_all().sum(model.transaction_count) == 3
        assert await model.distinct("sensor_id") == [1]


async def test_finished_fields_can_be_compared(anywhere, model):
    with anywhere.needing(BUCKET_READS):
        for condition, means in [
            (model.mean > 30, [40]),
            (model.mean == 20, [20]),
            (model.mean_humidity < 9, [40]),
            (model.mean_humidity == None, [20]),  # noqa: E711
            (Not(model.mean_humidity < 9), [20]),
            (In(model.mean, [1, 40]), [40]),
            (model.closing == 30, [20]),
            (Or(model.opening > 35, model.low < 0), [40]),
        ]:
            assert [b.mean for b in await model.find(condition).to_list()] == means, condition
        with pytest.raises(BucketError, match="is a number"):
            await model.find(model.mean < "30").to_list()


async def test_what_the_server_cannot_do_with_a_finished_field_raises(model):
    class Means(BaseModel):
        mean: float | None = None

    for attempt in [
        lambda: model.find_all().sort(-model.mean).to_list(),
        lambda: model.find_all().project(Means).to_list(),
        lambda: model.find({"mean": {"$mod": [2, 0]}}).to_list(),
        lambda: model.find({"$expr": {"$gt": ["$mean", "$low"]}}).to_list(),
        lambda: model.find_all().max(model.closing),
        lambda: model.aggregate([{"$match": {"mean": 20}}]).to_list(),
        lambda: model.aggregate([{"$set": {"x": 1}}, {"$match": {"$or": [{"mean": 2}]}}]).to_list(),
        lambda: model.aggregate([{"$project": {"mean": 1}}]).to_list(),
        lambda: model.aggregate([], Means).to_list(),
        lambda: model.find_one({}, sort=[("mean", -1)]),
        lambda: model.find(model.reading.temperature > 1).to_list(),
        lambda: model.distinct("mean"),
    ]:
        with pytest.raises(BucketError, match=r"find_readings\(\)"):
            await attempt()


async def test_beanies_writes_raise_and_name_the_call_to_use(model):
    bucket, change = model.model_construct(), Set({"total": 0})
    for attempt in [
        *(bucket.insert, bucket.create, bucket.save, bucket.save_changes),
        *(bucket.replace, bucket.delete, model.bulk_writer),
        *(model.find_all().delete, model.find_all().delete_many, model.find_one().delete),
        lambda: bucket.set({"total": 0}),
        lambda: bucket.inc({"total": 1}),
        lambda: bucket.update(change),
        lambda: model.insert_one(bucket),
        lambda: model.insert_many([bucket]),
        lambda: model.replace_many([bucket]),
        lambda: model.update_all(change),
        lambda: model.find_all().update(change),
        lambda: model.find_all().set({"total": 0}),
        lambda: model.find_one().upsert(change, on_insert=bucket),
        lambda: model.find_one().replace_one(bucket),
    ]:
        with pytest.raises(BucketError, match=r"Use (record|find_readings)\("):
            await attempt()
    assert await model.find_readings().count() == 3


async def test_an_apps_ordinary_documents_work_on_every_client(anywhere):
    class Station(Document):
        name: str

    await anywhere.start(Station)
    await Station(name="a").insert()
    async with BulkWriter() as writer:
        await Station.insert_one(Station(name="b"), bulk_writer=writer)
        await Station.find_one(Station.name == "a").update(Set({"name": "c"}), bulk_writer=writer)
    names = [{"$sort": {"name": 1}}, {"$project": {"_id": 0, "name": 1}}]
    assert await Station.aggregate(names).to_list() == [{"name": "b"}, {"name": "c"}]
    assert [row async for row in Station.aggregate(names)] == [{"name": "b"}, {"name": "c"}]

import pytest
from pymongo.errors import PyMongoError

from beanie_bucket import BucketError, RecordResult
from tests.support import reading, temperatures


@pytest.fixture
async def session(replica_site):
    async with replica_site.database.client.start_session() as session:
        yield session


@pytest.mark.parametrize(("ending", "left"), [("commit", [0, 1, 3, 4]), ("abort", [1, 2])])
async def test_readings_commit_and_abort_with_the_transaction(replica_site, session, ending, left):
    model = await replica_site.model(reading(1, 1), reading(2, 2), max_readings=2)
    await session.start_transaction()
    assert await model.record(reading(1, 1), session=session) == RecordResult(duplicates=1)
    await model.record_many([reading(m, m) for m in (0, 3, 4)], session=session, batch_size=2)
    inside = model.find_readings(session=session)
    assert await inside.find({"temperature": 2}).delete() == 1
    assert [row.total for row in await inside.summarize("1h").to_list()] == [8]
    assert await model.find_readings().count() == 2
    await getattr(session, f"{ending}_transaction")()
    assert temperatures(await model.find_readings().to_list()) == left
    assert (await model.verify()).ok


@pytest.mark.parametrize("existing", [[], [0]], ids=["insert", "update"])
async def test_with_transaction_retries_after_a_conflict(replica_site, session, existing):
    model, errors = await replica_site.model(*(reading(m, m) for m in existing)), []

    async def work(session):
        await model.find_readings(session=session).count()
        await model.record(reading(1, 1))  # outside, and after the transaction's snapshot
        try:
            return await model.record_many([reading(1, 1), reading(2, 2)], session=session)
        except PyMongoError as error:
            errors.append(error)
            raise

    assert await session.with_transaction(work) == RecordResult(inserted=1, duplicates=1)
    assert [error.has_error_label("TransientTransactionError") for error in errors] == [True]
    assert temperatures(await model.find_readings().to_list()) == [*existing, 1, 2]


async def test_native_storage_refuses_to_write_in_a_transaction(replica_site, session):
    model = await replica_site.model(storage="timeseries")
    assert (await model.record(reading(0), session=session)).inserted == 1
    await session.start_transaction()
    with pytest.raises(BucketError, match=r"transaction.*storage='buckets'"):
        await model.record(reading(1), session=session)


async def test_a_write_that_the_replica_set_has_not_confirmed_is_an_error(replica_site):
    model, admin = await replica_site.model(), replica_site.database.client.admin
    unconfirmed = {"code": 64, "errmsg": "waiting for replication timed out"}
    data = {"failCommands": ["update"], "writeConcernError": unconfirmed}
    await admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=data)
    with pytest.raises(BucketError, match="may not be stored"):
        await model.record(reading(0))
    assert await model.record(reading(0)) == RecordResult(duplicates=1)

"""Opens a model's collection: picks the storage, makes what is missing, refuses what is foreign."""

import asyncio
import logging
from collections.abc import Mapping

from beanie_bucket.clients import is_mock
from beanie_bucket.commands import indexes
from beanie_bucket.errors import BucketError, StorageError, UnavailableError, UnsupportedError
from beanie_bucket.spec import FORMAT_VERSION, META, Spec
from beanie_bucket.stores.base import Server, Store
from beanie_bucket.stores.buckets import BucketStore
from beanie_bucket.stores.driver import Driver, code_of
from beanie_bucket.stores.timeseries import TimeSeriesStore, creation_options
from beanie_bucket.values import Doc, dig

logger = logging.getLogger("beanie_bucket")

_NAMESPACE_EXISTS = 48
# A page of the default 32 KB holds few buckets, and so few repeats for zstd to find. Larger pages
# than these would save more, but a bucket that is not in the cache is read with its whole page.
_ZSTD = {
    "storageEngine": {"wiredTiger": {"configString": "block_compressor=zstd,leaf_page_max=64KB"}}
}


async def open_store(spec: Spec, collection: object, *, manage_indexes: bool) -> Store:
    driver = Driver.canonical(collection)
    server = await _describe_server(driver)
    has_native = server.version >= (5,)
    if spec.storage == "timeseries" and not has_native:
        found = ".".join(map(str, server.version)) or "a mock"
        raise UnsupportedError(
            f"{spec.name} has storage='timeseries', which needs MongoDB 5.0 or later, not {found}. "
            "Use storage='auto' or 'buckets'."
        )
    described = await driver.describe()
    created = described is None
    if described is None:
        native = spec.storage != "buckets" and has_native and not spec.native_obstacle
        described = await _create(spec, driver, native) if native or manage_indexes else {}
    store = _store_for(spec, driver, server, described)
    await (_check_native if store.storage == "timeseries" else _check_buckets)(store, described)
    if created and isinstance(store, BucketStore) and manage_indexes:
        await store.drop_rollups()  # any that exist are of a collection that was dropped
    if manage_indexes:
        await _create_indexes(store)
    await store.inspect()
    await store.start_expiry(may_change=manage_indexes or store.storage == "timeseries")
    return store


async def _describe_server(driver: Driver) -> Server:
    if is_mock(driver.raw):
        return Server((), majority_by_default=False)
    version = tuple((await driver.command({"buildInfo": 1}))["versionArray"][:3])
    if version < (5,):
        return Server(version, majority_by_default=False)
    hello = await driver.command({"hello": 1})
    replicated = hello.get("msg") == "isdbgrid" or "setName" in hello
    # With arbiters the default may be w=1, and majority reads may never catch up with it.
    voters, arbiters = len(hello.get("hosts", ())), len(hello.get("arbiters", ()))
    outvoted = arbiters > 0 and voters <= (voters + arbiters) // 2 + 1
    return Server(version, majority_by_default=replicated and not outvoted)


async def _create(spec: Spec, driver: Driver, native: bool) -> Doc:
    # Hosted services may refuse the choice of compressor.
    choices = [creation_options(spec)] if native else [_ZSTD, {}]
    for options in choices:
        try:
            await driver.command({"create": driver.name, **options})
            break
        except BucketError as error:
            if code_of(error) == _NAMESPACE_EXISTS:  # another worker was first
                break
            if options is choices[-1] or isinstance(error, UnavailableError):
                raise
            logger.info("%s: creating the collection without zstd: %s", spec.name, error)
    for _ in range(100):
        if described := await driver.describe():
            return described
        await asyncio.sleep(0.05)  # the other worker has made the buckets, but not yet their view
    raise StorageError(
        f"The collection {driver.name!r} could not be made, though the server says it exists. "
        f"Drop what is left of it: 'system.buckets.{driver.name}'."
    )


def _store_for(spec: Spec, driver: Driver, server: Server, described: Doc) -> Store:
    if is_mock(driver.raw):
        from beanie_bucket.stores.mock import MockStore  # mongomock is an optional extra

        return MockStore(spec, driver, server)
    kind = described.get("type", "collection")
    if kind == "view" or "collation" in described.get("options", {}):
        raise _mismatch(
            spec, driver, "a view" if kind == "view" else "a collection with a collation"
        )
    if kind == "timeseries" and spec.storage == "auto" and spec.native_obstacle:
        raise _mismatch(spec, driver, f"timeseries, which cannot have {spec.native_obstacle}")
    if kind == "timeseries" and spec.storage != "buckets":
        return TimeSeriesStore(spec, driver, server)
    if kind == "timeseries" or spec.storage == "timeseries":
        stored = "timeseries" if kind == "timeseries" else "buckets or other plain documents"
        raise _mismatch(spec, driver, stored)
    return BucketStore(spec, driver, server)


async def _check_buckets(store: Store, described: Doc) -> None:
    spec, driver = store.spec, store.primary
    if dig(described, "options.capped"):
        raise _mismatch(spec, driver, "a capped collection")
    existing = await driver.indexes()
    own = {"_bucket.version": FORMAT_VERSION, "_bucket.layout": spec.layout}
    if indexes.find_index(existing, indexes.unique_keys(spec)):
        # It has been checked in full before. What came since is at an end of one of the indexes.
        orders: list[Doc] = [{"_id": 1}, {"_id": -1}, {"start_date": 1}]
        searches: list[list[Doc]] = [[{"$sort": order}, {"$limit": 1}] for order in orders]
    else:
        searches = [[]]
    for search in searches:
        foreign: list[Doc] = [*search, {"$match": {"$nor": [own]}}, {"$limit": 1}]
        for document in await driver.rows([*foreign, {"$project": {"_bucket": 1}}]):
            raise _foreign(spec, driver, document)
    _check_index_names(store, existing, "buckets")


def _foreign(spec: Spec, driver: Driver, document: Doc) -> StorageError:
    version, layout = dig(document, "_bucket.version"), dig(document, "_bucket.layout")
    if version is None:
        return _mismatch(spec, driver, f"documents of another kind, such as _id {document['_id']}")
    if version != FORMAT_VERSION:
        return StorageError(
            f"The collection {driver.name!r} is in format version {version}, and this release of "
            f"beanie-bucket knows version {FORMAT_VERSION}. Upgrade it, or move the data to "
            "another collection with copy_from."
        )
    return _mismatch(spec, driver, f"buckets, {layout}")


async def _check_native(store: Store, described: Doc) -> None:
    spec, driver, options = store.spec, store.primary, described["options"]["timeseries"]
    key = spec.key_names
    for document in await driver.rows([{"$limit": 1}]):
        meta = document.get(options.get("metaField"), {})
        key = tuple(meta) if isinstance(meta, dict) else (f"(a {type(meta).__name__})",)
    stored = indexes.native_layout(key, options["timeField"])
    if options.get("metaField") != META:
        stored += f" metaField={options.get('metaField')}"
    if stored != indexes.native_layout(spec.key_names, spec.time):
        raise _mismatch(spec, driver, f"timeseries, {stored}")
    _check_index_names(store, await driver.indexes(), "timeseries")


def _check_index_names(store: Store, existing: Mapping[str, Doc], storage: str) -> None:
    own = store.indexes()[0].document["name"]
    for name in existing:
        if name.startswith(indexes.LAYOUT_PREFIX) and name != own:
            layout = name.removeprefix(indexes.LAYOUT_PREFIX)
            raise _mismatch(store.spec, store.driver, f"{storage}, {layout}")


async def _create_indexes(store: Store) -> None:
    existing = await store.primary.indexes()
    missing = [
        index
        for index in store.indexes()
        if not indexes.find_index(existing, list(index.document["key"].items()))
    ]
    if missing:
        await store.primary.call("create_indexes", missing)
    _check_index_names(store, await store.primary.indexes(), store.storage)


def _mismatch(spec: Spec, driver: Driver, stored: str) -> StorageError:
    layout = spec.layout
    if spec.storage == "timeseries":
        layout = indexes.native_layout(spec.key_names, spec.time)
    return StorageError(
        f"The collection {driver.name!r} does not fit {spec.name}.\n"
        f"  stored:   {stored}\n"
        f"  declared: {spec.storage}, {layout}\n"
        f"Give {spec.name} a new Settings.name and move the data with "
        f"`await {spec.name}.copy_from(database[{driver.name!r}])`. "
        "If the collection holds nothing that you need, drop it."
    )

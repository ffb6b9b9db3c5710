"""Makes Motor, PyMongo and mongomock-motor look alike to any Beanie, without patching them."""

import inspect
from collections.abc import Generator
from typing import Any


def adapt_database(database: Any) -> Any:
    """Wrap a database so that `init_beanie` and all documents work with its client.

    Beanie 2 needs this for Motor and mongomock-motor; Beanie 1.30 needs it for PyMongo's async
    client and mongomock-motor. It does no harm elsewhere. Nothing is patched: the database that
    you pass in behaves as before.
    """
    return _Database(unwrap(database))


def unwrap(adapted: Any) -> Any:
    """The driver's own object."""
    return adapted._wrapped if isinstance(adapted, _Proxy) else adapted


def is_mock(driver_object: Any) -> bool:
    # The mock's classes claim to be Motor's, but their bases do not.
    return any(base.__module__ == "mongomock_motor" for base in type(unwrap(driver_object)).__mro__)


async def resolved(value: Any) -> Any:
    """PyMongo's `aggregate` and `list_indexes` give a coroutine, Motor's the cursor itself."""
    return await value if inspect.isawaitable(value) else value


class _Proxy:
    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_wrapped":
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __getitem__(self, name: str) -> Any:
        return self._wrapped[name]

    def __eq__(self, other: object) -> bool:
        return bool(self._wrapped == unwrap(other))

    def __hash__(self) -> int:
        return hash(self._wrapped)

    def __repr__(self) -> str:
        return f"adapted({self._wrapped!r})"


class _Client(_Proxy):
    def append_metadata(self, driver_info: Any) -> None:
        """Motor and the mock would take this name for a database's."""
        if hasattr(type(self._wrapped), "append_metadata"):
            self._wrapped.append_metadata(driver_info)


class _Database(_Proxy):
    @property
    def client(self) -> _Client:
        return _Client(self._wrapped.client)

    def __getitem__(self, name: str) -> "_Collection":
        return _Collection(self._wrapped[name])

    def get_collection(self, *args: Any, **options: Any) -> "_Collection":
        return _Collection(self._wrapped.get_collection(*args, **options))

    async def create_collection(self, *args: Any, **options: Any) -> "_Collection":
        return _Collection(await self._wrapped.create_collection(*args, **options))

    async def list_collection_names(self, *args: Any, **options: Any) -> Any:
        if is_mock(self):
            options.pop("authorizedCollections", None)
            options.pop("nameOnly", None)
        return await self._wrapped.list_collection_names(*args, **options)


class _Collection(_Proxy):
    def aggregate(self, *args: Any, **options: Any) -> "_Cursor":
        return _Cursor(self._wrapped.aggregate(*args, **options))

    async def bulk_write(self, requests: Any, *args: Any, **options: Any) -> Any:
        if is_mock(self):
            requests = [_MockRequest(request) for request in requests]
            options.pop("comment", None)
        return await self._wrapped.bulk_write(requests, *args, **options)


class _Cursor(_Proxy):
    """Beanie 2 awaits an aggregation before it reads from it, and Beanie 1 does not."""

    def __await__(self) -> Generator[Any, None, Any]:
        return self._open().__await__()

    def __aiter__(self) -> "_Cursor":
        return self

    async def __anext__(self) -> Any:
        return await anext(await self._open())

    async def to_list(self, length: int | None = None) -> Any:
        return await (await self._open()).to_list(length)

    async def _open(self) -> Any:
        self._wrapped = await resolved(self._wrapped)
        return self._wrapped


class _MockRequest(_Proxy):
    """PyMongo's requests pass a `sort` to the bulk builder, which the mock's does not take."""

    def _add_to_bulk(self, builder: Any) -> None:
        self._wrapped._add_to_bulk(_MockBuilder(builder))


class _MockBuilder(_Proxy):
    def __getattr__(self, name: str) -> Any:
        method = super().__getattr__(name)

        def add(*args: Any, **options: Any) -> Any:
            return method(*args, **{k: v for k, v in options.items() if v is not None})

        return add

"""What the queries of readings and of summaries have in common."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Generic, TypeVar

from beanie_bucket.query import frames

T = TypeVar("T")


class Query(ABC, Generic[T]):
    """Lazy and immutable: nothing is sent until you ask for results, and you can ask again."""

    @abstractmethod
    def _chunks(self) -> AsyncGenerator[list[T], None]: ...

    async def to_list(self) -> list[T]:
        """Every result."""
        found: list[T] = []
        async with aclosing(self._chunks()) as chunks:
            async for chunk in chunks:
                found += chunk
        return found

    async def __aiter__(self) -> AsyncIterator[T]:
        """Every result, a few thousand in memory at a time."""
        async with aclosing(self._chunks()) as chunks:
            async for chunk in chunks:
                for item in chunk:
                    yield item


class FrameQuery(Query[T]):
    @abstractmethod
    def _table(self) -> frames.Table: ...

    async def to_arrow(self) -> Any:
        """A `pyarrow.Table`, typed and zone-aware even when empty. Needs the extra `arrow`."""
        return (await self._filled("arrow")).to_arrow()

    async def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with the same columns. Needs the extra `pandas`."""
        return (await self._filled("pandas")).to_pandas()

    async def to_polars(self) -> Any:
        """A `polars.DataFrame` with the same columns. Needs the extra `polars`."""
        return (await self._filled("polars")).to_polars()

    async def _filled(self, extra: str) -> frames.Table:
        frames.require(extra)
        table = self._table()
        async with aclosing(self._chunks()) as chunks:
            async for chunk in chunks:
                table.add(chunk)
        return table

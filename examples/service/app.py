"""A FastAPI service for temperature readings.

On your own server: `MONGODB_URI=mongodb://host/database uvicorn app:app --workers 4`.
It has no authentication; add yours before it leaves loopback.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from beanie import init_beanie
from fastapi import Body, Depends, FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from pydantic import AwareDatetime, BaseModel, Discriminator, Field, Tag
from pymongo import AsyncMongoClient

from beanie_bucket import BucketDocument, BucketError, RecordResult, bucketed, computed

MOST_READINGS = 10_000
MOST_SUMMARIES = 20_000


class Reading(BaseModel):
    sensor: str = Field(min_length=1, max_length=100)
    timestamp: AwareDatetime
    temperature: float = Field(allow_inf_nan=False)


@bucketed(granularity="1h", key="sensor")
class Temperatures(BucketDocument[Reading]):
    sensor: str
    mean: float = computed.avg("temperature")
    low: float = computed.min("temperature")
    high: float = computed.max("temperature")

    class Settings:
        name = "temperatures"


class ReadingPage(BaseModel):
    items: list[Reading]
    next: str | None


class Scope(BaseModel):
    sensor: str | None = None
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None

    def readings(self) -> Any:
        query = Temperatures.find_readings().between(self.start, self.end)
        return query if self.sensor is None else query.find(Temperatures.sensor == self.sensor)


# Without the discriminator, a 422 would also list why a list is not one reading, or the reverse.
OneOrMany = Annotated[
    Annotated[Reading, Tag("reading")]
    | Annotated[list[Reading], Field(max_length=MOST_READINGS), Tag("readings")],
    Discriminator(lambda body: "readings" if isinstance(body, list) else "reading"),
]


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with AsyncMongoClient[Any](os.environ["MONGODB_URI"]) as client:
        database = client.get_default_database("sensors")
        await init_beanie(database=database, document_models=[Temperatures])
        yield


app = FastAPI(title="Temperatures", lifespan=lifespan)


@app.exception_handler(BucketError)
async def explain(_: Request, error: BucketError) -> JSONResponse:
    if isinstance(error, ValueError):
        where = ["query"] if error.position is None else ["body", error.position, error.field]
        return JSONResponse(
            {"detail": [{"loc": where, "msg": str(error), "type": "value_error"}]}, 422
        )
    if isinstance(error, ConnectionError):
        return JSONResponse({"detail": "The database is away. Send the same request again."}, 503)
    raise error


@app.exception_handler(RequestValidationError)
async def refuse(_: Request, error: RequestValidationError) -> JSONResponse:
    # FastAPI's own handler echoes the input, and so fails on a NaN, which JSON cannot hold.
    faults = [{name: fault[name] for name in ("loc", "msg", "type")} for fault in error.errors()]
    return JSONResponse({"detail": faults}, 422)


@app.post("/readings")
async def record(body: Annotated[OneOrMany, Body()]) -> RecordResult:
    """Store one reading or a list. Sending the same again changes nothing."""
    if isinstance(body, list):
        return await Temperatures.record_many(body)
    return await Temperatures.record(body)


@app.get("/readings")
async def readings(
    scope: Annotated[Scope, Depends()],
    size: Annotated[int, Query(ge=1, le=MOST_READINGS)] = 100,
    after: str | None = None,
) -> ReadingPage:
    """Readings in time order. Pass a page's `next` as `after` to get the one that follows."""
    page = await scope.readings().page(size, after=after)
    return ReadingPage(items=page.items, next=page.next)


@app.get("/latest")
async def latest() -> list[Reading]:
    """The newest reading of each sensor."""
    return await Temperatures.find_readings().latest()


@app.get("/summaries")
async def summaries(
    scope: Annotated[Scope, Depends()],
    every: str = "1h",
    tz: str = "UTC",
    fill: Literal["null", "previous", "linear"] | None = None,
) -> list[Temperatures.Summary]:
    """One row for each sensor and window."""
    rows = []
    async for row in scope.readings().summarize(every, tz=tz, fill=fill):
        rows.append(row)
        if len(rows) > MOST_SUMMARIES:
            fault = f"Over {MOST_SUMMARIES:,} rows. Use a coarser window or a shorter range."
            raise HTTPException(
                422, [{"loc": ["query", "every"], "msg": fault, "type": "too_long"}]
            )
    return rows


@app.get("/", include_in_schema=False)
async def chart() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))

"""Imports a CSV export of the VLINDER weather stations, and summarises it.

The file is UTF-8 with these columns, among any others: Vlinder (the station), Datum
(YYYY-MM-DD), Tijd (UTC), Temperatuur, and optionally Globe Temperatuur and Neerslagsom.
Needs the extras `testing` and `pandas`.
"""

import argparse
import asyncio
import csv
import sys
from datetime import datetime

import pandas as pd
from beanie import init_beanie
from pydantic import BaseModel, Field

from beanie_bucket import BucketDocument, BucketError, bucketed, computed
from beanie_bucket.testing import temporary_database

REQUIRED = ["vlinder", "datum", "tijd (utc)", "temperatuur"]


class Observation(BaseModel, str_strip_whitespace=True):
    station: str = Field(validation_alias="vlinder", min_length=1)
    timestamp: datetime
    temperature: float = Field(validation_alias="temperatuur")
    globe_temperature: float | None = Field(None, validation_alias="globe temperatuur")
    rain_counter: float | None = Field(None, validation_alias="neerslagsom")


@bucketed(granularity="1h", key="station")
class Weather(BucketDocument[Observation]):
    station: str
    sum_temperature: float = computed.sum("temperature")
    avg_temperature: float = computed.avg("temperature")
    globe_values: int = computed.count("globe_temperature")


def read(path: str) -> pd.DataFrame:
    """Everything stays text, so that the reading model alone decides what is valid."""
    frame = pd.read_csv(
        path, sep=None, engine="python", encoding="utf-8-sig", dtype=str, skipinitialspace=True
    )
    frame = frame.dropna(how="all").rename(columns=lambda name: name.strip().lower())
    if missing := [name for name in REQUIRED if name not in frame.columns]:
        raise ValueError(
            f"the first line must name the columns {missing}. It has {list(frame.columns)}."
        )
    return frame.assign(
        timestamp=frame["datum"].str.strip() + "T" + frame["tijd (utc)"].str.strip()
    )


async def report(frame: pd.DataFrame) -> None:
    async with temporary_database() as database:
        await init_beanie(database=database, document_models=[Weather])
        result = await Weather.record_many(frame)
        print(f"{result.inserted:,} readings in {await Weather.count():,} hourly buckets")
        if result.duplicates or result.conflicts:
            print(f"{result.duplicates:,} repeats dropped; {result.conflicts:,} conflicts kept")

        everything = Weather.find_readings()
        rain = {"rain": computed.increase("rain_counter")}
        async for total in everything.summarize(by=(), fields=rain):
            print(f"Sum of temperatures: {total.sum_temperature:,.1f}")
            print(f"Globe temperatures: {total.globe_values:,}")
            print("Rain at all stations:", "unknown" if total.rain is None else f"{total.rain:.1f}")

        hot = await everything.find(Weather.reading.temperature >= 25).summarize("30m").to_list()
        count = sum(row.transaction_count for row in hot)
        print(f"25 degrees or more, per 30 minutes: {count:,} readings in {len(hot):,} rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    path = parser.parse_args().path
    try:
        frame = read(path)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"{path}: {error}")
    try:
        asyncio.run(report(frame))
    except BucketError as error:
        row = (
            "" if error.position is None else f"\n{frame.iloc[error.position][REQUIRED].to_dict()}"
        )
        sys.exit(f"{path}: {error}{row}")


if __name__ == "__main__":
    main()

"""Starts the service on loopback, on a throwaway database with a week of made-up readings."""

import argparse
import asyncio
import math
import random
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import uvicorn
from app import Reading, Temperatures, app
from beanie import init_beanie

from beanie_bucket.testing import temporary_database

MEANS = {"greenhouse": 22, "kitchen": 20, "roof": 9}


def sample() -> Iterator[Reading]:
    chance = random.Random(0)
    now = datetime.now(timezone.utc).replace(second=0, microsecond=0)
    for minutes in range(7 * 24 * 60, 0, -5):
        if 3000 < minutes < 3600 or 7400 < minutes < 7700:  # two outages
            continue
        timestamp = now - timedelta(minutes=minutes)
        daylight = math.sin((timestamp.hour + timestamp.minute / 60 - 9) * math.pi / 12)
        for sensor, mean in MEANS.items():
            temperature = round(chance.gauss(mean + 4 * daylight, 0.8), 1)
            yield Reading(sensor=sensor, timestamp=timestamp, temperature=temperature)


async def serve(port: int) -> None:
    async with temporary_database() as database:
        await init_beanie(database=database, document_models=[Temperatures])
        await Temperatures.record_many(sample())
        await uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, lifespan="off")).serve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # unwind, so that the server is stopped
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(parser.parse_args().port))

"""Runs every benchmark on one server and prints the tables. Use an otherwise idle machine."""

import argparse
import asyncio
import os
import platform
import sys
from collections import defaultdict
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from beanie_bucket.testing import mongod, temporary_database
from benchmarks import report, workloads
from benchmarks.growth import growth
from benchmarks.speed import small_writes, whole_workload


async def run(uri: str, scale: float, chart: Path | None) -> None:
    sections = defaultdict(list)
    async with temporary_database(uri) as database:
        server = (await database.command("buildInfo"))["version"]
        for jobs in (
            whole_workload(database, "reference", workloads.reference(scale)),
            small_writes(database, scale),
            whole_workload(database, "dense", workloads.dense(scale)),
            growth(uri, database, scale),
        ):
            async for section, result in jobs:
                print(f"{section}: {result.job}: {result.ratio:.2f}", file=sys.stderr)
                sections[section].append(result)
    packages = ", ".join(f"{name} {version(name)}" for name in ("beanie", "pymongo", "pydantic"))
    print(f"MongoDB {server}, Python {platform.python_version()}, {packages}, scale {scale:g}.\n")
    for section, results in sections.items():
        print(report.table(section, results))
    if chart:
        report.chart(sections["reference: against the peer"], chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="a share of the full workloads")
    parser.add_argument("--chart", type=Path, help="where to save the chart")
    options = parser.parse_args()
    with ExitStack() as stack:
        server = mongod("8.0", arguments=["--wiredTigerCacheSizeGB", "2"])
        uri = os.environ.get("MONGODB_URI") or stack.enter_context(server).uri
        asyncio.run(run(uri, options.scale, options.chart))


main()

import re
import subprocess
import sys

from tests.system.test_docs import ROOT

PROGRAM = """\
from datetime import datetime
from typing_extensions import assert_type

from pydantic import BaseModel

from beanie_bucket import BucketDocument, RecordResult, bucketed, computed


class Reading(BaseModel):
    sensor_id: int
    timestamp: datetime
    temperature: float


class Other(BaseModel):
    name: str


@bucketed(granularity="1h", key="sensor_id")
class Temperatures(BucketDocument[Reading]):
    sensor_id: int
    mean: float = computed.avg("temperature")
    readings: int = computed.count()

    @computed.sum
    @staticmethod
    def hot(reading: Reading) -> int:
        return int(reading.temperature >= 25)

    @computed.max(version=2)
    @staticmethod
    def kelvin(reading: Reading) -> float:
        return reading.temperature + 273.15


async def use(reading: Reading, now: datetime) -> list[Temperatures.Summary]:
    assert_type(await Temperatures.record(reading), RecordResult)
    await Temperatures.record_many([{"sensor_id": 1}], on_invalid=lambda error: error.field)
    query = Temperatures.find_readings(Temperatures.sensor_id == 1).between(now, None)
    assert_type(await query.to_list(), list[Reading])
    assert_type((await query.page(5)).items, list[Reading])
    async for each in query.find(Temperatures.reading.temperature >= 25):
        assert_type(each, Reading)
    bucket = (await Temperatures.find(Temperatures.mean > 30).to_list())[0]
    assert_type(bucket.measurements, list[Reading])
    await Temperatures.record(Other(name="x"))  # wrong
    await Temperatures.record_many([Other(name="x")])  # wrong
    await Temperatures.record(reading, on_duplicate="last")  # wrong
    query.find(Temperatures.reading.temprature >= 25)  # wrong
    return await query.summarize("1d", fields={"low": computed.min("temperature")}).to_list()
"""


def test_strict_mypy_passes_users_programs_and_catches_wrong_readings(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    examples = ["examples/quickstart.py", "examples/service/app.py"]
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "program.py", *examples]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = set(re.findall(r"(\w+\.py):(\d+): error", output))
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == {("program.py", str(n)) for n, line in lines if line.endswith("# wrong")}, (
        output
    )

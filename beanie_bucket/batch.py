"""Valid readings on their way to a store."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from beanie_bucket.spec import Key, Policy, Spec
from beanie_bucket.values import Doc


@dataclass(slots=True)
class Batch:
    """Valid readings in their order of arrival. Every list has one item for each reading."""

    keys: list[Key]
    times: list[datetime]
    measurements: list[Doc]
    sizes: list[int]
    values: list[list[Any]]
    """A column for each of the spec's sources."""

    @classmethod
    def empty(cls, spec: Spec) -> "Batch":
        return cls([], [], [], [], [[] for _ in spec.sources])

    def __len__(self) -> int:
        return len(self.times)

    def extend(self, other: "Batch") -> None:
        self.keys += other.keys
        self.times += other.times
        self.measurements += other.measurements
        self.sizes += other.sizes
        for column, more in zip(self.values, other.values):
            column += more


@dataclass(slots=True)
class Delivery:
    """A batch and how to store it. A store sets each outcome as soon as it is certain."""

    batch: Batch
    policy: Policy
    session: Any
    outcomes: bytearray = field(init=False)

    def __post_init__(self) -> None:
        self.outcomes = bytearray(len(self.batch))

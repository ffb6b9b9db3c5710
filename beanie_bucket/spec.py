"""The frozen form of a declaration, from which every command is made."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from operator import itemgetter
from typing import Any, Literal

from beanie_bucket.aggregates import READINGS, Aggregate, Component, Source
from beanie_bucket.codec import Codec
from beanie_bucket.fields import Field, Type
from beanie_bucket.periods import Period
from beanie_bucket.values import Doc

Policy = Literal["keep_distinct", "keep_first", "keep_last", "keep_all"]
Storage = Literal["buckets", "timeseries", "auto"]
Key = tuple[Any, ...]
"""The stored values that name one series."""

FORMAT_VERSION = 1
META = "metadata"


@dataclass(frozen=True)
class Declared:
    """A field of the bucket model: `name` in Python, `stored` in the collection."""

    name: str
    stored: str
    type: Type


@dataclass(frozen=True, eq=False)
class Spec:
    name: str
    codec: Codec
    key: Mapping[Field, Declared]
    computed: Mapping[Declared, Aggregate]
    period: Period
    storage: Storage
    on_duplicate: Policy
    max_readings: int
    expire_after: timedelta | None
    rollups: tuple[Period, ...]
    """Coarsest first."""

    @cached_property
    def time(self) -> str:
        return self.codec.time.path

    @cached_property
    def key_names(self) -> tuple[str, ...]:
        """The key's names in a bucket."""
        return tuple(declared.stored for declared in self.key.values())

    @cached_property
    def key_paths(self) -> tuple[str, ...]:
        """The key's names in a flat document."""
        return tuple(field.path for field in self.key)

    @cached_property
    def key_of_bucket(self) -> Callable[[Doc], Key]:
        return picker(self.key_names)

    @cached_property
    def key_of_flat(self) -> Callable[[Doc], Key]:
        return picker(self.key_paths)

    def bucket_key(self, key: Key) -> Doc:
        return dict(zip(self.key_names, key))

    def flat_key(self, key: Key) -> Doc:
        return dict(zip(self.key_paths, key))

    @cached_property
    def slots(self) -> Mapping[Component, tuple[str, ...]]:
        """Where a bucket stores each component. Fields that share one store it once."""
        slots: dict[Component, tuple[str, ...]] = {READINGS: ("transaction_count",)}
        by_name = sorted(self.computed.items(), key=lambda item: item[0].stored)
        for declared, aggregate in by_name:
            if aggregate.is_own_component:
                (component,) = aggregate.components
                slots[component] = (*slots.get(component, ()), declared.stored)
        for declared, aggregate in by_name:
            for place, component in enumerate(aggregate.components):
                slots.setdefault(component, (f"_bucket.components.{declared.stored}_{place}",))
        return slots

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        return sources_of(list(self.slots))

    @cached_property
    def slots_by_source(self) -> list[tuple[Component, tuple[str, ...], int]]:
        """`slots`, each with its source's place in `sources`, or past their end if it has none."""
        places = (*self.sources, None)
        return [(c, paths, places.index(c.source)) for c, paths in self.slots.items()]

    @cached_property
    def layout(self) -> str:
        """What decides which bucket a reading belongs to."""
        key = ",".join(self.key_names)
        return f"key={key} window={self.period.label} tz={self.period.zone.name} time={self.time}"

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever a stored component would mean something else."""
        described = sorted(
            [path, component.merge, component.takes, self._describe(component.source)]
            for component, paths in self.slots.items()
            for path in paths
        )
        text = json.dumps([FORMAT_VERSION, self.layout, described])
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @cached_property
    def native_obstacle(self) -> str | None:
        """What the declaration needs that a native time-series collection lacks."""
        if self.on_duplicate == "keep_last":
            return "on_duplicate='keep_last', because it cannot change a stored reading"
        if self.rollups:
            return "rollups"
        if any(field.path == META and field not in self.key for field in self.codec.fields):
            return f"a reading field named {META!r}, which is where it keeps the key"
        return None

    def _describe(self, source: Source | None) -> str:
        if source is None:
            return ""
        if source.field is None:
            return f"{source.name}() v{source.version} offset={self.codec.keep_offset}"
        # A default stands in for the value in readings stored before the field existed.
        defaults = map(str, self.codec.defaults_along(source.field))
        return f"{source.field.path} defaults={','.join(defaults)}"


def key_names_in(layout: str) -> list[str]:
    """The key that a stored `Spec.layout` names."""
    return list(filter(None, layout.removeprefix("key=").partition(" window=")[0].split(",")))


def sources_of(users: Sequence[Component | Aggregate]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(user.source for user in users if user.source))


def picker(names: Sequence[str] | Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    """`itemgetter`, but it gives a tuple for any number of names or indexes."""
    if len(names) > 1:
        return itemgetter(*names)
    if names:
        name = names[0]
        return lambda document: (document[name],)
    return lambda _: ()

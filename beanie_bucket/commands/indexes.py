"""The indexes that each storage needs."""

from collections.abc import Mapping

from pymongo import IndexModel

from beanie_bucket.spec import META, Spec
from beanie_bucket.values import Doc

Keys = list[tuple[str, int]]

EXPIRY: Keys = [("end_date", 1)]
START: Keys = [("start_date", 1)]
MARKS: Keys = [("_bucket.mark", 1), ("start_date", 1)]

# The main index carries the layout in its name. The server refuses a second name for the same
# keys, so two layouts cannot both claim a collection, even while it is empty.
LAYOUT_PREFIX = "beanie_bucket "


def unique_keys(spec: Spec) -> Keys:
    return [(name, 1) for name in (*spec.key_names, "start_date", "part")]


def for_buckets(spec: Spec) -> list[IndexModel]:
    indexes = [IndexModel(unique_keys(spec), unique=True, name=LAYOUT_PREFIX + spec.layout)]
    if spec.key:
        indexes.append(IndexModel(START))
    if spec.rollups:
        indexes.append(IndexModel(MARKS))
    return indexes


def native_layout(key_names: tuple[str, ...], time: str) -> str:
    return f"key={','.join(sorted(key_names))} time={time}"


def native_keys(spec: Spec) -> Keys:
    return [*((f"{META}.{name}", 1) for name in sorted(spec.key_names)), (spec.time, 1)]


def for_native(spec: Spec) -> list[IndexModel]:
    name = LAYOUT_PREFIX + native_layout(spec.key_names, spec.time)
    return [IndexModel(native_keys(spec), name=name)]


def for_rollups(spec: Spec) -> IndexModel:
    names = ("_bucket.epoch", "_bucket.level", *spec.key_names, "start_date")
    return IndexModel([(name, 1) for name in names], unique=True)


def find_index(indexes: Mapping[str, Doc], keys: Keys) -> tuple[str, Doc] | None:
    """Search the result of `index_information()` by keys: users may have chosen the name."""
    return next(((name, i) for name, i in indexes.items() if list(i["key"]) == keys), None)

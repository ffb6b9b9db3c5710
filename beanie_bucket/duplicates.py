"""Applies an `on_duplicate` policy to new readings of one series. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from pydantic import BaseModel

from beanie_bucket.batch import Batch
from beanie_bucket.fields import Kind, Type, stored_fields, stored_name
from beanie_bucket.results import RecordResult
from beanie_bucket.spec import Key, Policy, Spec
from beanie_bucket.values import Doc

# What became of a reading. A batch's outcomes are a bytearray, which starts as all UNKNOWN.
UNKNOWN, INSERTED, DUPLICATE, REPLACED, EXPIRED, INSERTED_CONFLICT, DUPLICATE_CONFLICT = range(7)


def tally(outcomes: bytes | bytearray) -> RecordResult:
    count = outcomes.count
    return RecordResult(
        inserted=count(INSERTED) + count(INSERTED_CONFLICT),
        duplicates=count(DUPLICATE) + count(DUPLICATE_CONFLICT),
        replaced=count(REPLACED),
        expired=count(EXPIRED),
        conflicts=count(INSERTED_CONFLICT) + count(DUPLICATE_CONFLICT) + count(REPLACED),
    )


@dataclass(slots=True)
class Addition:
    """A reading to write, by its index in the batch."""

    index: int
    measurement: Doc
    outcomes: dict[int, int]
    """True once it is written: its own, and those of its repeats in the same batch."""
    replaces: list[Doc] = field(default_factory=list)


@dataclass(slots=True)
class Resolution:
    additions: list[Addition]
    """In time order, then in order of arrival."""
    outcomes: dict[int, int]
    """Of the readings that need no write."""


def resolve(
    spec: Spec,
    policy: Policy,
    key: Key,
    batch: Batch,
    indexes: Sequence[int],
    stored: Iterable[Doc],
) -> Resolution:
    """Decide each reading in turn, as if it had been recorded alone. `indexes` is in time order."""
    times, time = batch.times, spec.time
    stored_at: dict[datetime, list[Doc]] = {}
    for measurement in stored:
        stored_at.setdefault(measurement[time], []).append(measurement)
    resolution = Resolution([], {})
    instant = None
    old: list[Doc] = []
    new: list[Addition] = []
    for index in indexes:
        measurement = batch.measurements[index]
        if times[index] != instant:
            resolution.additions += new
            instant, old, new = times[index], stored_at.get(times[index], []), []
            if not old:
                new.append(Addition(index, measurement, {index: INSERTED}))
                continue
            if old == [measurement] and policy != "keep_all":
                resolution.outcomes[index] = DUPLICATE
                continue
        present = old + [addition.measurement for addition in new]
        twin = _find_twin(spec, key, measurement, present)
        if policy == "keep_all" or (policy == "keep_distinct" and twin is None):
            outcome = INSERTED_CONFLICT if twin is None else INSERTED
            new.append(Addition(index, measurement, {index: outcome}))
        elif policy == "keep_last" and (twin is None or len(present) > 1):
            kept = _with_unknown_fields(spec.codec.model, measurement, present[-1])
            correction = Addition(index, kept, {index: REPLACED}, old)
            for overtaken in new:
                correction.outcomes |= overtaken.outcomes
                correction.replaces = correction.replaces + overtaken.replaces
            old, new = [], [correction]
        else:
            # A repeat of a reading in this batch is only safe to drop once that one is written.
            place = (twin or 0) - len(old)
            outcomes = new[place].outcomes if place >= 0 else resolution.outcomes
            outcomes[index] = DUPLICATE_CONFLICT if twin is None else DUPLICATE
    resolution.additions += new
    return resolution


def _find_twin(spec: Spec, key: Key, measurement: Doc, others: list[Doc]) -> int | None:
    """The place among `others` of the same reading: defaults applied, the offset ignored."""
    if measurement in others:
        return others.index(measurement)
    codec = spec.codec
    names = measurement.keys()
    if not (codec.encoded or codec.keep_offset) and all(other.keys() == names for other in others):
        return None
    flat_key = spec.flat_key(key)
    reading, *readings = [
        ([getattr(loaded, field.name) for field in codec.fields], loaded.model_extra)
        for loaded in codec.load([each | flat_key for each in [measurement, *others]])
    ]
    return readings.index(reading) if reading in readings else None


def _with_unknown_fields(model: type[BaseModel], correction: Doc, replaced: Doc) -> Doc:
    """Old code that corrects a reading keeps the fields that only newer code knows."""
    if model.model_config.get("extra") == "allow":
        return correction
    kept = replaced | correction
    for name, info in stored_fields(model).items():
        name, held = stored_name(name, info), Type.of(info.annotation)
        if held.kind is Kind.MODEL and type(kept.get(name)) is type(replaced.get(name)) is dict:
            kept[name] = _with_unknown_fields(held.annotation, kept[name], replaced[name])
    return kept

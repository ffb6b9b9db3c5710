"""Reads another collection as flat readings, whatever shape it keeps them in."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing
from datetime import datetime, timedelta, timezone
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from beanie_bucket.codec import OFFSET
from beanie_bucket.fields import stored_name
from beanie_bucket.spec import META, Spec
from beanie_bucket.stores.base import each
from beanie_bucket.stores.driver import Driver
from beanie_bucket.values import Doc, revive

_DOCUMENTS_AT_ONCE = 200


class Copied(dict[str, Any]):
    """A reading that remembers which source document it came from."""

    origin: object = None


async def read_collection(
    spec: Spec, source: Driver, match: Doc, model: type[BaseModel] | None
) -> AsyncIterator[Doc]:
    """`model` is the source's Beanie document, if it has one: it knows aliases and defaults."""
    options = (await source.describe() or {}).get("options", {}).get("timeseries")
    shape = _Shape(spec, options or {}, model)
    # The order decides which of two conflicting readings came first. Ids are the best evidence.
    order = {options["timeField"]: 1, "_id": 1} if options else {"_id": 1}
    pipeline = [{"$match": match}, {"$sort": order}]
    size = _DOCUMENTS_AT_ONCE * (10 if options else 1)
    async with aclosing(each(source.batches(pipeline, size))) as documents:
        async for document in documents:
            for flat in shape.readings(revive(document)):
                copied = Copied(flat)
                copied.origin = document["_id"]
                yield copied


class _Shape:
    def __init__(self, spec: Spec, native: Doc, model: type[BaseModel] | None) -> None:
        self._spec, codec = spec, spec.codec
        self._meta = native.get("metaField", META)
        self._names = {name: f.path for f in codec.fields for name in (f.name, f.path)}
        self._names = {d.stored: f.path for f, d in spec.key.items()} | self._names
        self._defaults = {}
        for name, info in (model.model_fields if model else {}).items():
            if name in self._names and name != "id":
                self._names.setdefault(stored_name(name, info), self._names[name])
                if info.default is not PydanticUndefined:
                    self._defaults[self._names[name]] = info.default
        if native:
            self._names.setdefault(native["timeField"], spec.time)
        self._scalar_meta = spec.key_paths[0] if native and len(spec.key) == 1 else None

    def readings(self, document: Doc) -> Iterator[Doc]:
        own = self._fields(document)
        meta = document.get(self._meta)
        if isinstance(meta, Mapping):
            own = self._fields(meta) | own
        elif meta is not None and self._scalar_meta:
            own.setdefault(self._scalar_meta, meta)
        own = self._defaults | own
        array = self._array_in(document)
        if array is None:
            yield self._with_offset(own, document)
            return
        # A reading's own timestamp decides its window: the bucket's dates are not to be trusted.
        own.pop(self._spec.time, None)
        own = {name: value for name, value in own.items() if name in self._names.values()}
        for measurement in array:
            fields = self._fields(measurement) if isinstance(measurement, Mapping) else {}
            yield self._with_offset(own | fields, measurement)

    def _array_in(self, document: Doc) -> list[Any] | None:
        """The readings of a bucket: `measurements`, or any other list of things with a time."""
        time = self._spec.time
        for name, value in document.items():
            if isinstance(value, list) and name not in self._names:
                timed = any(isinstance(v, Mapping) and time in self._fields(v) for v in value[:1])
                timed |= not value and "start_date" in document
                # Two of three signs: the usual name, times inside, and no time of its own.
                if (name == "measurements") + timed + (time not in self._fields(document)) >= 2:
                    return value
        return None

    def _fields(self, document: Mapping[str, Any]) -> Doc:
        found = {
            self._names[name]: value for name, value in document.items() if name in self._names
        }
        if self._spec.codec.allows_extra:
            known = {*self._names, "_id", "_class_id", "revision_id", OFFSET, self._meta}
            found |= {name: value for name, value in document.items() if name not in known}
        return found

    def _with_offset(self, flat: Doc, stored: Any) -> Doc:
        time = flat.get(self._spec.time)
        if self._spec.codec.keep_offset and isinstance(time, datetime):
            minutes = stored.get(OFFSET)
            if isinstance(minutes, int) and abs(minutes) < 24 * 60:
                flat[self._spec.time] = time.astimezone(timezone(timedelta(minutes=-minutes)))
        return flat

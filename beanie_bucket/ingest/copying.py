"""Reads another collection as flat readings, whatever shape it keeps them in."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing
from datetime import datetime, timedelta, timezone
from typing import Any

from pydantic import BaseModel

from beanie_bucket.codec import OFFSET, UNSTEADY, steady_default
from beanie_bucket.fields import Kind, Type, stored_name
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
    # The order decides which of two conflicting readings came first. Ids are the best evidence,
    # except in our own buckets, where the server makes some and clients the others.
    order = {options["timeField"]: 1, "_id": 1} if options else {"_id": 1}
    if any("_bucket" in document for document in await source.rows([{"$limit": 1}])):
        order = {"start_date": 1, "part": 1}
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
        self._names = {declared.stored: field.path for field, declared in spec.key.items()}
        for field in codec.fields:
            alias = codec.model.model_fields[field.name].validation_alias
            for name in (*getattr(alias, "choices", [alias]), field.name, field.path):
                if isinstance(name, str):
                    self._names[name] = field.path
        self._defaults = {}
        fields = dict(model.model_fields) if model else {}
        meta = Type.of(fields[self._meta].annotation) if self._meta in fields else None
        fields |= meta.annotation.model_fields if meta and meta.kind is Kind.MODEL else {}
        for name, info in fields.items():
            if name in self._names and name != "id":
                self._names.setdefault(stored_name(name, info), self._names[name])
                if not info.is_required() and (default := steady_default(info)) is not UNSTEADY:
                    self._defaults[self._names[name]] = default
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
        array = self._array_in(document)
        if array is None:
            yield self._with_offset(self._defaults | own, document)
            return
        found = [self._fields(item) if isinstance(item, Mapping) else {} for item in array]
        # Readings take from their bucket only what none of them has: not its dates, nor its
        # summary of their values.
        shared = set(self._names.values()) - {self._spec.time}.union(*found)
        shared |= set(self._spec.key_paths)
        own = self._defaults | {name: value for name, value in own.items() if name in shared}
        for fields, measurement in zip(found, array):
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
            known = {*self._names, "_id", "_class_id", "revision_id", self._meta}
            known |= {OFFSET} if self._spec.codec.keep_offset else set()
            found |= {name: value for name, value in document.items() if name not in known}
        return found

    def _with_offset(self, flat: Doc, stored: Any) -> Doc:
        time = flat.get(self._spec.time)
        if self._spec.codec.keep_offset and isinstance(time, datetime):
            minutes = stored.get(OFFSET)
            if isinstance(minutes, int) and abs(minutes) < 24 * 60:
                flat[self._spec.time] = time.astimezone(timezone(timedelta(minutes=-minutes)))
        return flat

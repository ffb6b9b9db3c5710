"""Reads another collection as flat readings, whatever shape it keeps them in."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing
from datetime import datetime, timedelta, timezone
from typing import Any

from pydantic import BaseModel

from beanie_bucket.codec import OFFSET, UNSTEADY, steady_default
from beanie_bucket.errors import ArgumentError
from beanie_bucket.fields import Kind, Type, stored_name
from beanie_bucket.ingest.cleaning import cleaned
from beanie_bucket.spec import META, Spec, key_names_in
from beanie_bucket.stores.driver import Driver
from beanie_bucket.values import Doc, dig, revive

_DOCUMENTS_AT_ONCE = 200


class Copied(dict[str, Any]):
    """A reading that remembers which source document it came from."""

    origin: object = None


async def read_models(
    spec: Spec, readings: AsyncIterator[BaseModel], model: type[BaseModel]
) -> AsyncIterator[Doc]:
    """Another model's readings, as its defaults, encoders and expiry give them."""
    paths = _paths_by_name(spec)
    matched = set(map(paths.get, model.model_fields))
    for name, info in model.model_fields.items():
        if (path := paths.get(stored_name(name, info))) and path not in matched:
            paths.setdefault(name, path)
    async for reading in readings:
        yield Copied(
            (paths.get(name, name), cleaned(value))
            for name, value in reading
            if name in paths or spec.codec.allows_extra
        )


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
    async with aclosing(source.batches(pipeline, size)) as batches:
        async for documents in batches:
            for document in documents:
                shape.learn(document)
            for document in documents:
                for flat in shape.readings(revive(document)):
                    copied = Copied(flat)
                    copied.origin = document.get("_id")
                    yield copied


def _paths_by_name(spec: Spec) -> dict[str, str]:
    """Each name that a field of the reading goes by, and the field's stored name."""
    paths = {declared.stored: field.path for field, declared in spec.key.items()}
    for field in spec.codec.fields:
        alias = spec.codec.model.model_fields[field.name].validation_alias
        for name in (*getattr(alias, "choices", [alias]), field.name, field.path):
            if isinstance(name, str):
                paths[name] = field.path
    return paths


class _Shape:
    def __init__(self, spec: Spec, native: Doc, model: type[BaseModel] | None) -> None:
        self._spec = spec
        self._meta = native.get("metaField", META)
        self._names = _paths_by_name(spec)
        self._values = set(self._names.values()) - {spec.time, *spec.key_paths}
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
        self._arrays: dict[str, set[str]] = {}
        """The lists that have been seen to hold readings, and the fields that those had."""

    def learn(self, document: Doc) -> None:
        """One document may not show its shape, as when its list is empty, but its neighbours do."""
        for name, value in document.items():
            if isinstance(value, list) and name not in self._names:
                items = (item for item in value if isinstance(item, Mapping))
                held = {field for item in items for field in self._fields(item)}
                if self._spec.time in held and self._has_values(held):
                    self._arrays.setdefault(name, set()).update(held)

    def readings(self, document: Doc) -> Iterator[Doc]:
        if layout := dig(document, "_bucket.layout"):
            # All else in one of our buckets is computed, whatever it is called.
            document = {name: document[name] for name in (*key_names_in(layout), "measurements")}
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
        # Readings take from a bucket only what none has: not its dates, nor its summary of them.
        shared = self._values.difference(self._arrays.get(array, ())).union(self._spec.key_paths)
        own = self._defaults | {name: value for name, value in own.items() if name in shared}
        for item in document[array]:
            measurement = item if isinstance(item, Mapping) else {}
            yield self._with_offset(own | self._fields(measurement), measurement)

    def _array_in(self, document: Doc) -> str | None:
        """The name of the list that holds its readings, or `None` if it is a reading itself."""
        own = self._fields(document)
        lists = [n for n, v in document.items() if isinstance(v, list) and n not in self._names]
        arrays = [name for name in lists if name in self._arrays]
        if "measurements" in (arrays if self._spec.time in own else lists):
            return "measurements"
        places = [f"its list {name!r}" for name in arrays]
        if self._spec.time in own and self._has_values(set(own)):
            places.append("the document itself")
        if len(places) > 1:
            raise ArgumentError(
                f"The source document with _id {document.get('_id')!r} cannot be copied: its "
                f"readings could be {' or '.join(places)}. Copy from a view that keeps only one "
                "of them, or pass the readings to record_many()."
            )
        return next(iter(arrays), None)

    def _has_values(self, fields: set[str]) -> bool:
        return not (self._values and self._values.isdisjoint(fields))

    def _fields(self, document: Mapping[str, Any]) -> Doc:
        found = {
            self._names[name]: value for name, value in document.items() if name in self._names
        }
        if self._spec.codec.allows_extra:
            known = {*self._names, "_id", "_class_id", "revision_id", self._meta}
            known |= {OFFSET} if self._spec.codec.keep_offset else set()
            found |= {name: value for name, value in document.items() if name not in known}
        return found

    def _with_offset(self, flat: Doc, stored: Mapping[str, Any]) -> Doc:
        time = flat.get(self._spec.time)
        if self._spec.codec.keep_offset and isinstance(time, datetime):
            minutes = stored.get(OFFSET)
            if isinstance(minutes, int) and abs(minutes) < 24 * 60:
                flat[self._spec.time] = time.astimezone(timezone(timedelta(minutes=-minutes)))
        return flat

"""A Beanie document wired to a spec and a store. `BucketDocument` adds the public calls."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from beanie import Document
from beanie.odm.utils.encoder import Encoder
from pydantic import ConfigDict, Field, model_validator

from beanie_bucket.aggregates import Computed
from beanie_bucket.clients import unwrap
from beanie_bucket.declaration import Options, check_computed, compile_spec
from beanie_bucket.errors import BucketError, DeclarationError
from beanie_bucket.hooks import definition, reads
from beanie_bucket.hooks.startup import PendingCollection
from beanie_bucket.ingest.commit import Committer
from beanie_bucket.query.rows import row_model
from beanie_bucket.query.summaries import Target
from beanie_bucket.stores.base import Store


class OfTarget:
    """A class attribute that is worked out from the compiled declaration of each subclass."""

    def __init__(self, get: Any) -> None:
        self._get = get

    def __get__(self, instance: object, owner: type["HookedDocument"]) -> Any:
        # Beanie and other tools look at every attribute, of undeclared parents too.
        return self._get(owner._bucket_target()) if owner.__bucket_options__ else self


class HookedDocument(Document):
    model_config = ConfigDict(ignored_types=(Computed, OfTarget), arbitrary_types_allowed=True)

    start_date: datetime
    end_date: datetime
    part: int = 0
    transaction_count: int
    measurements: list[Any]
    # Beanie fetches declared fields only, and finishing the computed ones needs this.
    bucket_internals: dict[str, Any] | None = Field(None, alias="_bucket", exclude=True, repr=False)

    _find_one_query_class: ClassVar[Any] = reads.FindOneBucket
    _find_many_query_class: ClassVar[Any] = reads.FindManyBuckets

    # The first three are inherited; the others are each class's own.
    __bucket_base__: ClassVar[type["HookedDocument"] | None] = None
    __bucket_options__: ClassVar[Options | None] = None
    __bucket_computed__: ClassVar[dict[str, Computed]] = {}
    __bucket_target__: ClassVar[Target | None] = None
    __bucket_pending__: ClassVar[PendingCollection | None] = None
    __bucket_committer__: ClassVar[Committer | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__bucket_base__ is None:
            cls.__bucket_base__ = cls
            return
        if sum(issubclass(base, Document) for base in cls.__bases__) > 1:
            raise DeclarationError(
                f"{cls.__name__} has two Document bases, which Beanie would leave uninitialised. "
                "Make one of them a plain class or a BaseModel."
            )
        cls.__bucket_computed__ = definition.prepare_fields(cls, cls.__bucket_base__)
        cls.__bucket_target__ = cls.__bucket_pending__ = cls.__bucket_committer__ = None

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        if cls.model_config.get("alias_generator") is not Document.model_config["alias_generator"]:
            raise DeclarationError(
                f"{cls.__name__}: an alias_generator would rename the stored fields. Put it on the "
                "reading, or give single fields an alias."
            )
        # The rest has to wait, since a @bucketed of its own may be about to change the options.
        targets = (vars(parent).get("__bucket_target__") for parent in cls.__mro__)
        if inherited := next(filter(None, targets), None):
            codec = inherited.spec.codec
            check_computed(cls.__name__, cls.model_fields, cls.__bucket_computed__, codec)

    @classmethod
    def _bucket_declare(cls, options: Options) -> Target:
        base = cls.__bucket_base__
        assert base is not None
        (reading,) = get_args(cls.model_fields["measurements"].annotation)
        own = {name: f for name, f in cls.model_fields.items() if name not in base.model_fields}
        settings = getattr(cls, "Settings", None)
        spec = compile_spec(cls.__name__, reading, own, cls.__bucket_computed__, options, settings)
        members = definition.own_members(cls, base)
        name = f"{cls.__name__}Summary"
        summary = row_model(name, list(spec.key.values()), list(spec.computed), members)
        summary.__module__, summary.__qualname__ = cls.__module__, f"{cls.__qualname__}.Summary"
        cls.__bucket_options__ = options
        cls.__bucket_target__ = Target(spec, cls._bucket_store, summary, members)
        return cls.__bucket_target__

    @classmethod
    def _bucket_target(cls) -> Target:
        if cls.__bucket_options__ is None:
            raise DeclarationError(f"{cls.__name__} needs @bucketed(granularity=...) above it.")
        return cls.__bucket_target__ or cls._bucket_declare(cls.__bucket_options__)

    @classmethod
    def _bucket_committer(cls) -> Committer:
        if cls.__bucket_committer__ is None:
            raise BucketError(
                f"{cls.__name__} is not initialised. List it in init_beanie(document_models=...), "
                "and if it overrides custom_init, await super().custom_init() there."
            )
        return cls.__bucket_committer__

    @classmethod
    def _bucket_store(cls) -> Store:
        return cls._bucket_committer().store

    @classmethod
    def set_collection(cls, collection: Any) -> None:
        """Called by `init_beanie`."""
        earlier = cls.__bucket_pending__
        if earlier and unwrap(earlier.collection) != unwrap(collection):
            cls.__bucket_committer__ = None
        cls.__bucket_pending__ = PendingCollection(collection)
        super().set_collection(cls.__bucket_pending__)  # type: ignore[no-untyped-call]

    @classmethod
    async def custom_init(cls) -> None:
        """Called by `init_beanie`. An override must await `super().custom_init()`."""
        spec, pending = cls._bucket_target().spec, cls.__bucket_pending__
        assert pending is not None
        try:
            cls.__bucket_committer__ = Committer(await pending.open(spec))
        except BucketError:
            cls.__bucket_committer__ = None
            raise
        super().set_collection(pending.collection)  # type: ignore[no-untyped-call]

    @model_validator(mode="before")
    @classmethod
    def _bucket_finish(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and data.get("_bucket"):
            return reads.loaded(cls._bucket_target().spec, data)
        return data

    @classmethod
    async def distinct(
        cls, key: str, filter: Mapping[str, Any] | None = None, *args: Any, **options: Any
    ) -> list[Any]:
        store = cls._bucket_store()
        reads.check_stored(store, [key], "list")
        query = reads.visible(store, Encoder().encode({} if filter is None else filter))
        return await super().distinct(key, query, *args, **options)


if not TYPE_CHECKING:
    for _name, _remedy in reads.DOCUMENT_WRITES.items():
        setattr(HookedDocument, _name, staticmethod(reads.refusal(_name, _remedy)))

"""The error family. Only `BucketError` is public; the built-in bases tell its kinds apart."""

from collections.abc import Collection, Sequence
from typing import Any

from beanie_bucket.results import RecordResult


class BucketError(Exception):
    """Every error that the library raises. Its `__cause__` is the error behind it, if any.

    One that is the caller's to mend (a bad reading, filter, window, zone or token) is also a
    `ValueError`. One that may pass if you try again (the server is away) is also a
    `ConnectionError`.

    Attributes:
        position: Of an invalid reading: its place in the input, from 0.
        field: Of an invalid reading: the field at fault, dotted if nested. `None` if the fault is
            in the reading as a whole.
        result: From `record_many` and `copy_from`: what was stored before the error.
        unconfirmed: From the writers: the readings taken from the input that `result` does not
            count, as they were given. Send them again to lose nothing.
    """

    position: int | None = None
    field: str | None = None
    result: RecordResult = RecordResult()
    unconfirmed: Sequence[Any] = ()


class DeclarationError(BucketError, TypeError):
    """A model is declared wrongly."""


class ArgumentError(BucketError, ValueError):
    """A call was given something that it cannot use."""


class UnknownFieldError(ArgumentError, AttributeError):
    """A name is not a field of the reading."""


class InvalidReadingError(BucketError, ValueError):
    """A reading cannot be stored."""


class UnsupportedError(BucketError):
    """This storage, server or client cannot do what was asked."""


class StorageError(BucketError):
    """The collection holds something unexpected, or the server refused a command."""


class UnavailableError(BucketError, ConnectionError):
    """The server did not confirm in time; the same call may work later."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ArgumentError(f"{name}={value!r} is not known. Use one of {tuple(choices)}.")


def check_count(name: str, value: object, most: int, least: int = 1) -> int:
    """Return `value` as an int, if it is a whole number within the bounds."""
    if not isinstance(value, bool) and hasattr(value, "__index__"):
        count: int = value.__index__()
        if least <= count <= most:
            return count
    raise ArgumentError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")

"""Sensor data in MongoDB for Beanie apps.

The names below and those of `beanie_bucket.testing` are the public API. Other modules are not.
"""

from beanie_bucket import computed
from beanie_bucket.clients import adapt_database
from beanie_bucket.document import BucketDocument, bucketed
from beanie_bucket.errors import BucketError
from beanie_bucket.results import RecordResult

__all__ = [
    "BucketDocument",
    "BucketError",
    "RecordResult",
    "adapt_database",
    "bucketed",
    "computed",
]

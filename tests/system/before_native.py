"""Needs PyMongo 4.17 or earlier, so only `tests.matrix` collects it."""

import pytest

from beanie_bucket import BucketError
from tests.support import Site


async def test_timeseries_on_a_server_before_5_is_a_clear_error(own_server):
    async with Site.on(own_server("4.2"), "timeseries") as site:
        with pytest.raises(BucketError, match=r"5\.0 or later, not 4\.2.*storage='auto'"):
            await site.model()
        assert await site.database.list_collection_names() == []

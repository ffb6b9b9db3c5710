"""Throwaway MongoDB servers and databases, for tests, demos and benchmarks.

Servers listen on loopback only, keep their data in a temporary folder, and stop when the block
ends. The pytest fixtures are in `beanie_bucket.testing.fixtures`.
"""

from beanie_bucket.testing.databases import temporary_database
from beanie_bucket.testing.servers import Deployment, mongod, replica_set, sharded_cluster

__all__ = ["Deployment", "mongod", "replica_set", "sharded_cluster", "temporary_database"]

"""Everything that knows how Beanie and Pydantic build, start and query a document."""

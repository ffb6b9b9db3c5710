"""Pure functions from a spec to MongoDB commands. Nothing here talks to a server."""

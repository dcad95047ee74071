"""The gateway serves the HTTP API, on aiohttp."""

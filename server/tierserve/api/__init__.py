"""The HTTP server: each protocol's routes, health and metrics, and the playground."""

"""The HTTP plumbing that all protocols share: connections, the middleware, bodies, headers and their limits."""

"""HTTP: schemas, routes, metrics and the playground."""

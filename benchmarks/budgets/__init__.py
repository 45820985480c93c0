"""How many budgets are kept under load: on a server, at the engine, or in a simulator."""

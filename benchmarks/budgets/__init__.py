"""How many budgets are kept under load, and at what quality: on a server, or in a simulator."""

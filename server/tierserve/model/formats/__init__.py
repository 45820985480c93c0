"""How weights and their settings are stored: our own format, the hub's, and that of the released checkpoints."""

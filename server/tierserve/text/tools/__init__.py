"""Tool calls: their plain types, each family's format, and how they are shown, constrained and read."""

"""Measures the tiers of a ladder against each other, on the back ends alone, for `tierserve compare`."""

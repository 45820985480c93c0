"""Decides what each step computes, and at which tier. It touches no tensor and reads no clock."""

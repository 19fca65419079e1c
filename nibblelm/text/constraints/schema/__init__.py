"""Turning a JSON schema into one that llguidance enforces, and that never allows more."""

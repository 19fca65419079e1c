"""A conversation, and its saved form."""

"""Replacements that are too long for a row. Each is imported when a rule first needs it."""

"""The policy: its schema, its migrations and its description."""

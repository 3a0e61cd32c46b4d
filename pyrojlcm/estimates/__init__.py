"""The fitted record, and its parameters, criteria, tests and summary."""

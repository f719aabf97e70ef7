"""The nearest donors of each row."""

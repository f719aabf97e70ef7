"""The fitted model: its parts, how it is fitted, how it fills, and how it is saved."""

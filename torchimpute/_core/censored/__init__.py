"""Gaps that are values beyond a detection limit."""

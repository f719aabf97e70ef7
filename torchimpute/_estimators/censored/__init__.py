"""Estimates of values that lie beyond a detection limit."""

"""Estimates from the nearest rows of the reference."""

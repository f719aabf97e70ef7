"""Estimates from the most similar columns, for tables that are about as wide as long."""

"""Batched solvers for many small problems."""

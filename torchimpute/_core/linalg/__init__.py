"""Batched solvers, and the Gaussian models that several estimators share."""

"""The estimator for tables with about as many columns as rows, or more."""

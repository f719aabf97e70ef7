"""Censored tables as instruments write them, with features as rows and samples as columns."""

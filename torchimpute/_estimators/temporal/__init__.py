"""Estimates from the steps before and after a gap."""

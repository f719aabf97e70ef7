"""Kernels for the CPU. Importing any of them imports Numba."""

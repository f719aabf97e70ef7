"""Kernels for NVIDIA cards. Importing any of them imports Triton."""

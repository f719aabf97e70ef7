"""Kernels for NVIDIA GPUs. Importing any of them imports Triton."""

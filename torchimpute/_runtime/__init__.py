"""Chunks, memory, devices and progress."""

"""NVIDIA DALI as a backend."""

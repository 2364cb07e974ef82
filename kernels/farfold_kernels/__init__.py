"""Compute kernels for the CPU and CUDA. They take and return arrays and scalars, and do not validate their input."""

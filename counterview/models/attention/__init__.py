"""Attention kernels, masks and attention recording."""

"""Checkpoint loading and validation."""

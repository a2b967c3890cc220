"""Aggregate metrics, confidence intervals and controls."""

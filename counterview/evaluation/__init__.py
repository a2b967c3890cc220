"""Benchmarks, resumable runs, metrics, DRBench and hyperparameter search."""

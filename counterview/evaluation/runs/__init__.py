"""Resumable runs, shared by `eval`, `drbench`, `tune` and `batch`."""

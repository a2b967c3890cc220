"""Runs model coroutines, batches their work items, and defines the backend interface that they call."""

"""KV caches and prefix caching."""

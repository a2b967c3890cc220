"""Model loading, prompt encoding, forward passes and KV caches. No other package imports transformers."""

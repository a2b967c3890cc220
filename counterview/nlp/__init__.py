"""English parsing. This package imports neither torch nor a model."""

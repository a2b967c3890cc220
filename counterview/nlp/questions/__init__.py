"""The question parser."""

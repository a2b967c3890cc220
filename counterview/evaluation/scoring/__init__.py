"""Answer extraction and grading."""

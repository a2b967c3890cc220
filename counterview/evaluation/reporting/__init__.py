"""Tables, plots and answer diffs for a scored run."""

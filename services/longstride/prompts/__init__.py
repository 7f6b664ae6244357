"""Chat prompts for `bench`, `check` and `train`."""

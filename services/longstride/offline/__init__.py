"""A replica in one process, for `train`, `check` and the tests."""

"""The benchmark client: sends requests through the public APIs and reports their timings."""

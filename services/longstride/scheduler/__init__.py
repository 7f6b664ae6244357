"""Queue, KV pages and round plans."""

"""The scheduler service: it owns the queue, the KV pages and the prefix cache, and plans rounds."""

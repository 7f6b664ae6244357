"""The `longstride` command."""

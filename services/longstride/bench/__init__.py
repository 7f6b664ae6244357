"""The load generator behind `longstride bench`."""

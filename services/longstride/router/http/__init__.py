"""The HTTP server that the HTTP APIs share."""

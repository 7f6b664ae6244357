"""The HTTP server, which serves whichever APIs it is given and knows none of their formats."""

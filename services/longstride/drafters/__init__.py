"""The drafters: one file for each method, with its model, its loader and its proposals."""

"""How the two workers pass trees, runs and hidden states to each other."""

"""What acts on the logits: processors, grammar masks and log-probabilities."""

"""Matrix products, in 16 bits and FP8."""

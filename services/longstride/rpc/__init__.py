"""What all four services share: gRPC set-up and metrics."""

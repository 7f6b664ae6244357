"""What the services and the clients share: gRPC set-up, authentication, metrics and messages."""

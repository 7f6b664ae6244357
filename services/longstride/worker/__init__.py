"""What both workers share: the FutureMap, CUDA graphs, the link and the gRPC server."""

#!/bin/sh
# Call the gRPC API through reflection, without .proto files: sh examples/grpcurl.sh [HOST:PORT]
set -e
address="${1:-127.0.0.1:50051}"

grpcurl -plaintext "$address" longstride.v1.Inference/GetModel

grpcurl -plaintext -d '{
  "messages": [{"role": "user", "content": "What is the capital of France?"}],
  "temperature": 0, "max_tokens": 8
}' "$address" longstride.v1.Inference/Generate

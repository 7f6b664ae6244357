#!/bin/sh
# Chat over HTTP, whole and then streamed: sh examples/curl.sh [HOST:PORT]
set -e
url="http://${1:-127.0.0.1:8000}/v1/chat/completions"

curl -sS --fail-with-body "$url" -H 'Content-Type: application/json' -d '{
  "messages": [{"role": "user", "content": "What is the capital of France?"}],
  "temperature": 0, "max_tokens": 8
}'
echo

curl -sS --fail-with-body --no-buffer "$url" -H 'Content-Type: application/json' -d '{
  "messages": [{"role": "user", "content": "What is the capital of Italy?"}],
  "temperature": 0, "max_tokens": 8, "stream": true
}'

#!/bin/sh
# Write the Python stubs under OUT: stubs.sh VENV OUT
set -e
PATH="$(cd "$1" && pwd)/bin:$PATH"
generate() { python -m grpc_tools.protoc -Iprotos "$@"; }
generate --python_out="$2" --mypy_out=quiet:"$2" protos/flowtick/v1/*.proto
generate --grpc_python_out="$2" --mypy_grpc_out=quiet:"$2" $(grep -l '^service ' protos/flowtick/v1/*.proto)
# The parameters' comments are the command's help, and stubs leave comments out.
python tools/parameter_help.py protos/flowtick/v1/request.proto > "$2/flowtick/v1/request_help.json"
python tools/keywords.py protos/flowtick/v1/request.proto > "$2/flowtick/v1/keywords.py"

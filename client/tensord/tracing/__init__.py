"""Turns lazy tensors and Python functions into programs. It knows no protobuf and no network."""

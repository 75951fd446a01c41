"""Runs programs on buffers, with NumPy or XLA. It knows no session and no protobuf."""

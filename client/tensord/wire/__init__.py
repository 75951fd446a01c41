"""Graphs, values and errors to and from protobuf. The client and the server share it."""

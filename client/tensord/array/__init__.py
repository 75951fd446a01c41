"""Lazy tensors and the functions on them. Everything here composes the primitives of `ir`."""

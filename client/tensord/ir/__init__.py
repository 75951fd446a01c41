"""Errors, types, graphs and the type rule of each op. The client and the server share them."""

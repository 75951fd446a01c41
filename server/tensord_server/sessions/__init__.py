"""Sessions: their lives, their variables, and the order of their transactions."""

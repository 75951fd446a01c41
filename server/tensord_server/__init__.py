"""The tensord server. Importing this package loads nothing, so that `tensord health` is quick."""

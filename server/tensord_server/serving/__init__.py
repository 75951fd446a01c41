"""Models and published functions, called with sessions that hold their state."""

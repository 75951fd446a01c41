"""What the server tells its operator: counts and logs. Every other layer may import it."""

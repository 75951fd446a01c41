"""Durable sessions in SQL. It knows bytes and arrays, but no session in memory and no engine."""

"""The client: connections, sessions, and a private local server."""

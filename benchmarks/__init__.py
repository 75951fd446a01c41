"""tensord against its targets, and against other servers that can keep tensors resident."""

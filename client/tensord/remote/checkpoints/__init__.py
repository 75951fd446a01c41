"""Variables to and from safetensors files, a piece at a time."""

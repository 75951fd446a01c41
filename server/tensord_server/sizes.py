"""Sizes for people to read. It imports nothing, so that the command line stays quick."""


def format_bytes(size: float) -> str:
    size = min(size, 1e300)  # A product of dimensions can be too large for a float.
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if size < 999.5:  # Anything more would round to 1e+03.
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} EiB"

"""Text for terminals and logs. It imports nothing, so that the command line stays quick."""


def printable(text: str) -> str:
    """Names come from clients, so they must not reach a terminal or a log as control codes."""
    return text if text.isprintable() else "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]

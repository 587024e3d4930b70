"""Makes text from users and models safe to print."""


def one_line(text: str) -> str:
    """Collapse white space and spell out control characters, so that the terminal only shows the text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(text.split()))

"""Makes text from users and models safe to print."""

import os
import shlex
from collections.abc import Iterable

from kvlift.urls import without_secrets


def one_line(text: str) -> str:
    """Collapse white space, spell out control characters so that the terminal only shows them, and hide secrets."""
    text = " ".join(without_secrets(text).split())
    return "".join(_python_escape(char) for char in text)


def shell_line(words: Iterable[str]) -> str:
    """A command to paste into a shell. Control characters are written in `$'...'`, which the terminal only shows."""
    return " ".join(map(_shell_word, words))


def _python_escape(char: str) -> str:
    if char.isprintable():
        return char
    return ascii(char).strip("'")


def _shell_word(word: str) -> str:
    if word.replace("\n", "").replace("\t", "").isprintable():
        return shlex.quote(word)
    escaped = "".join(_shell_escape(char) for char in word)
    return f"$'{escaped}'"


def _shell_escape(char: str) -> str:
    if char.isprintable() and char not in "'\\":
        return char
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))

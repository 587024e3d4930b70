"""Lines that a user sees without having set up logging."""

import logging
import sys

log = logging.getLogger("kvlift")


def announce(what: str) -> None:
    """Log what is worth seeing by default. It gets through unless the program has said otherwise about our logger."""
    if log.level == logging.NOTSET and log.parent is logging.root:
        log.setLevel(logging.INFO)
    if log.hasHandlers():
        log.info("kvlift: %s", what)
    elif log.isEnabledFor(logging.INFO):
        print(f"kvlift: {what}", file=sys.stderr)

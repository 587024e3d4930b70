"""Lines that a user sees without having set up logging."""

import logging
import sys

log = logging.getLogger("kvlift")


def announce(message: str) -> None:
    """Log a line that is worth seeing by default. It is shown unless the program has silenced the `kvlift` logger."""
    if log.level == logging.NOTSET and log.parent is logging.root:
        log.setLevel(logging.INFO)
    if log.hasHandlers():
        log.info("kvlift: %s", message)
    elif log.isEnabledFor(logging.INFO):
        print(f"kvlift: {message}", file=sys.stderr)

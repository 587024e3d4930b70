"""One clear line, in the place of a traceback, when a release of SGLang lacks something that kvlift uses."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvlift.engines.releases import SGLANG
from kvlift.errors import ConfigError


def missing_hook(what: object) -> ConfigError:
    return ConfigError(
        f"kvlift can't attach to SGLang {SGLANG.installed()} ({what}): "
        f"install SGLang {SGLANG.supported}, or a newer kvlift"
    )


@contextmanager
def refusing_missing_hooks() -> Iterator[None]:
    """Put this around kvlift's start, to turn a missing module or attribute of SGLang's into a `ConfigError`."""
    try:
        yield
    except ImportError as error:
        if not (error.name or "").startswith("sglang."):
            raise
        message_without_path = str(error).partition(" (")[0]
        raise missing_hook(message_without_path) from None
    except AttributeError as error:
        # In a release that kvlift was tested with, this is a bug, and its traceback is needed.
        if not SGLANG.untested_warning():
            raise
        raise missing_hook(error) from None

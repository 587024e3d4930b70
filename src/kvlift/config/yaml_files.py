"""Parsing a user's YAML, whose aliases could expand a few lines to gigabytes."""

from typing import Any

import yaml

from kvlift.errors import ConfigError
from kvlift.units import MIB, format_size

MAX_EXPANDED_SIZE = MIB


def parse_yaml(data: bytes, source: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    """The document in `data`. Raises a ConfigError that begins with `source` and names the cause."""
    try:
        root = yaml.compose(data, loader)
        if root is not None:
            _check_expanded_size(root, source)
        return yaml.load(data, loader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{source} is not valid YAML: {_describe_error(error)}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{source} is not UTF-8 text, or has control characters: save it as UTF-8") from None
    # PyYAML lets these errors through from a scalar that does not fit its tag.
    except (ValueError, RecursionError, LookupError, AttributeError, TypeError) as error:
        raise ConfigError(f"{source} can't be read as YAML: {error}") from None


def _describe_error(error: yaml.MarkedYAMLError) -> str:
    parts = []
    # The context is named too, since an unclosed quote or a missing colon is only noticed on a later line.
    if error.context and error.context_mark:
        parts.append(f"{error.context} at line {error.context_mark.line + 1}")
    if error.problem and error.problem_mark:
        parts.append(f"{error.problem} at line {error.problem_mark.line + 1}")
    return ", ".join(parts)


def _check_expanded_size(root: yaml.Node, source: str) -> None:
    """Visit the document as if every alias were written out, and stop at the limit."""
    size = 0
    unvisited = [root]
    while unvisited:
        node = unvisited.pop()
        size += len(node.value)
        if size > MAX_EXPANDED_SIZE:
            limit = format_size(MAX_EXPANDED_SIZE)
            raise ConfigError(f"{source} has aliases that expand to over the limit of {limit}: write the values out")
        if isinstance(node, yaml.SequenceNode):
            unvisited += node.value
        elif isinstance(node, yaml.MappingNode):
            for key_and_value in node.value:
                unvisited += key_and_value

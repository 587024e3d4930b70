"""Hides the passwords and tokens in URLs, wherever text is shown or kept."""

import re

MASK = "***"

# A password may hold slashes and at signs. What follows the colon of `host:port/name@revision` is none.
_USER_AND_PASSWORD = re.compile(r"://(?:[^/:@\s]*:(?!\d+/)(?:(?!://)[^@\s])*|[^/@\s]*)(?:@[^/@\s]*)*@")
_QUERY = re.compile(r"""(://(?:(?!://)[^?#\s])*)([?#][^\s"']*)""")
_SCHEME = re.compile(r"^[a-z][a-z\d+.-]*://", re.I | re.A)
_ADDRESS_SETTINGS = ("cluster_master", "cluster_metadata")
_PARAMETER = re.compile(r"([?#&])(?:([\w.-]*)=)?([^#&]*)")
# These tell two models or pools apart, and grant nothing.
_PLAIN_PARAMETERS = ("device", "ref", "rev", "revision", "subfolder", "version")


def without_secrets(text: str) -> str:
    """`text` with *** for each URL's user, password and query values. A token may stand in any of them."""
    text = _USER_AND_PASSWORD.sub(f"://{MASK}@", text)
    return _QUERY.sub(lambda url: url[1] + _PARAMETER.sub(_masked_parameter, url[2]), text)


def address_without_secrets(address: str) -> str:
    """For text that is one server's address, with or without a scheme. All before its last @ is secret."""
    rest = without_scheme(address)
    scheme = address.removesuffix(rest)
    credentials, at, server = rest.rpartition("@")
    if not at:
        return without_secrets(address)
    if "?" in credentials or "#" in credentials:
        # The @ may be within a query's token, so what follows it may be secret too.
        return scheme + MASK
    return without_secrets(f"{scheme}{MASK}@{server}")


def setting_without_secrets(name: str, value: str) -> str:
    return address_without_secrets(value) if name.lower() in _ADDRESS_SETTINGS else without_secrets(value)


def without_scheme(address: str) -> str:
    return _SCHEME.sub("", address)


def _masked_parameter(match: re.Match[str]) -> str:
    separator, name, value = match.groups()
    if not value or name in _PLAIN_PARAMETERS:
        return match[0]
    return f"{separator}{name}={MASK}" if name else f"{separator}{MASK}"

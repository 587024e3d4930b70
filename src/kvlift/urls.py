"""Hides the passwords and tokens in URLs, wherever text is shown or kept."""

import re

MASK = "***"

# A password may hold slashes and at signs. In `host:port/name@revision`, what follows the colon is no password.
_USER_AND_PASSWORD = re.compile(r"://(?:[^/:@\s]*:(?!\d+/)(?:(?!://)[^@\s])*|[^/@\s]*)(?:@[^/@\s]*)*@")
_URL_WITH_QUERY = re.compile(r"""(?P<location>://(?:(?!://)[^?#\s])*)(?P<query>[?#][^\s"']*)""")
_SCHEME = re.compile(r"^[a-z][a-z\d+.-]*://", re.IGNORECASE | re.ASCII)
_ADDRESS_SETTINGS = ("cluster_master", "cluster_metadata")
_PARAMETER = re.compile(r"([?#&])(?:([\w.-]*)=)?([^#&]*)")
# These parameters tell two models or pools apart, and grant nothing.
_PLAIN_PARAMETERS = ("device", "ref", "rev", "revision", "subfolder", "version")


def without_secrets(text: str) -> str:
    """`text` with *** for each URL's user, password and query values. A token may stand in any of them."""
    text = _USER_AND_PASSWORD.sub(f"://{MASK}@", text)
    return _URL_WITH_QUERY.sub(_with_masked_query, text)


def address_without_secrets(address: str) -> str:
    """Mask the secrets in one server's address, which may lack a scheme. All before its last @ counts as secret."""
    rest = without_scheme(address)
    scheme = address.removesuffix(rest)
    credentials, at_sign, server = rest.rpartition("@")
    if not at_sign:
        return without_secrets(address)
    if "?" in credentials or "#" in credentials:
        # The @ may be within a query's token, so what follows it may be secret too.
        return scheme + MASK
    return without_secrets(f"{scheme}{MASK}@{server}")


def setting_without_secrets(name: str, value: str) -> str:
    if name.lower() in _ADDRESS_SETTINGS:
        return address_without_secrets(value)
    return without_secrets(value)


def without_scheme(address: str) -> str:
    return _SCHEME.sub("", address)


def _with_masked_query(url: re.Match[str]) -> str:
    return url["location"] + _PARAMETER.sub(_masked_parameter, url["query"])


def _masked_parameter(match: re.Match[str]) -> str:
    separator, name, value = match.groups()
    if not value or name in _PLAIN_PARAMETERS:
        return match[0]
    if name:
        return f"{separator}{name}={MASK}"
    return f"{separator}{MASK}"

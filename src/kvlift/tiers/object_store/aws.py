"""The usual AWS variables, and the meaning of S3's errors. No text from here holds an endpoint or a credential."""

import os
import re
from urllib.parse import urlsplit

from kvlift.errors import ConfigError
from kvlift.tiers.object_store.bucket import BucketRefused

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_CREDENTIAL_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
    "AWS_SKIP_SIGNATURE",
)
_HEADER_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN")
_HEADER_TEXT = re.compile(r"[!#-&(-~]*")
_URL_VARIABLES = ("AWS_REGION", "AWS_DEFAULT_REGION", *_ENDPOINT_VARIABLES)
_URL_TEXT = re.compile(r"[\w.:/@%~=+\[\]-]*", re.ASCII)
_SET_KEYS = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_GRANT_ACCESS = "access is denied: grant s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject"
_SET_REGION = "the bucket is in another region: set AWS_REGION"

_REFUSAL_BY_TEXT = {
    "<Code>NoSuchBucket<": "there is no such bucket: create it, or check its name and AWS_ENDPOINT_URL",
    "<Code>InvalidBucketName<": "that is no bucket's name: check it",
    "<Code>InvalidAccessKeyId<": "the service doesn't know the key: check AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL",
    "<Code>SignatureDoesNotMatch<": "the secret is wrong: check AWS_SECRET_ACCESS_KEY",
    "<Code>ExpiredToken<": "the session has expired: renew AWS_SESSION_TOKEN",
    "<Code>InvalidToken<": "the session's token is wrong: check AWS_SESSION_TOKEN",
    "<Code>RequestTimeTooSkewed<": "this host's clock is far from the service's: set it right",
    "<Code>AuthorizationHeaderMalformed<": _SET_REGION,
    "<Code>PermanentRedirect<": _SET_REGION,
    "redirect without LOCATION": _SET_REGION,
    "/latest/api/token": f"found no credentials, and no role of this instance: {_SET_KEYS}",
    "invalid peer certificate": "the service's certificate isn't trusted: name its authority in SSL_CERT_FILE",
    "status code: 403": _GRANT_ACCESS,
    # AWS denies a deletion key by key, in a reply of status 200.
    "code: AccessDenied": _GRANT_ACCESS,
    "status code: 401": f"access is denied: {_SET_KEYS}",
    "status code: 404": "there is no such bucket: check its name, and that AWS_ENDPOINT_URL has no path",
}
"""The first that an error's text has wins."""


def check_variables() -> bool:
    """Tidy the `AWS_` variables of this process, which obstore reads. Return whether the endpoint is plain HTTP."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        # A secret that was made from a file often ends with a line break.
        os.environ[name] = os.environ[name].strip()
        if not os.environ[name]:
            del os.environ[name]
    for name in (*_HEADER_VARIABLES, *_URL_VARIABLES):
        pattern = _URL_TEXT if name in _URL_VARIABLES else _HEADER_TEXT
        if not pattern.fullmatch(os.environ.get(name, "")):
            raise ConfigError(f"object_url: {name} has spaces, quotes or other characters that it can't have")
    if ("AWS_ACCESS_KEY_ID" in os.environ) != ("AWS_SECRET_ACCESS_KEY" in os.environ):
        raise ConfigError(f"object_url: only one half of the key is there: {_SET_KEYS}")
    scheme, host = _endpoint()
    if not any(name in os.environ for name in _CREDENTIAL_VARIABLES):
        if "AWS_PROFILE" in os.environ:
            raise ConfigError("object_url: AWS_PROFILE isn't read: run `aws configure export-credentials --format env`")
        # With none, the client would ask the cloud for this instance's role, which only AWS itself can honour.
        if host and not host.endswith((".amazonaws.com", ".amazonaws.com.cn")):
            raise ConfigError(f"object_url: found no credentials: {_SET_KEYS}")
    return scheme == "http"


def translate_error(error: Exception) -> OSError:
    """obstore's text has the endpoint, and the service's answer in it may have the key. So none of it is passed on."""
    text = str(error)
    for known_text, refusal in _REFUSAL_BY_TEXT.items():
        if known_text in text:
            return BucketRefused(refusal)
    status = re.search(r"status code: (\d{3})", text)
    if status:
        return OSError(f"the service answers with status {status[1]}")
    if re.search("timeout|timed ?out", text.partition("Debug source")[2].replace("retry_timeout", ""), re.IGNORECASE):
        return TimeoutError("the service doesn't answer")
    return OSError("the service can't be reached, or isn't S3: check it, and AWS_ENDPOINT_URL")


def _endpoint() -> tuple[str, str]:
    """Its scheme and its host. Both are empty for AWS's own."""
    name = next((name for name in _ENDPOINT_VARIABLES if name in os.environ), None)
    if name is None:
        return "", ""
    try:
        url = urlsplit(os.environ[name])
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.netloc
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(f"object_url: write {name} as https://HOST or http://HOST:PORT, with no user or password")
    return url.scheme, url.hostname or ""

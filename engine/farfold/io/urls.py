"""String operations on fsspec URLs. This module imports no library, so argument parsing can use it."""

import os
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from farfold.sanitize import escape_undecodable, remove_userinfo

_SCHEME = r"(?:\w+::)*[a-zA-Z][\w+.-]+://"
_URL_PARTS = re.compile(rf"({_SCHEME}|)(.*?)((?:\?|::).*|$)", re.DOTALL)
_QUERY = re.compile(r"\?.*?(?=::[\w+.-]+://|$)", re.DOTALL)


class UrlParts(NamedTuple):
    scheme: str  # "s3://" or "simplecache::s3://"; empty for a path within a filesystem
    path: str  # with the host or bucket
    tail: str  # the query string and the remaining links of a chained URL

    @property
    def is_http(self) -> bool:
        return self.scheme.endswith(("http://", "https://"))


def is_url(source: Any) -> bool:
    return isinstance(source, str) and re.match(_SCHEME, source) is not None


def split_url(url: str) -> UrlParts:
    return UrlParts(*_URL_PARTS.findall(url)[0])


def redact_url(url: str) -> str:
    """Remove the credentials and the query string from each link of `url`."""
    return _QUERY.sub("", remove_userinfo(url))


def join_url(url: str, relative_path: str) -> str:
    """Append `relative_path` to the path of `url`. The query is kept, because a token can cover a whole container."""
    parts = split_url(url)
    if parts.is_http:
        relative_path = quote(relative_path)
    path = posixpath.normpath(posixpath.join(parts.path, relative_path))
    return parts.scheme + ("" if path == "." else path) + parts.tail


def get_display_path(source: str | os.PathLike[str]) -> Path:
    """Return a local path, or the path of a URL, in a form whose name, stem and suffix are safe to print."""
    text = os.fspath(source)
    if is_url(text):
        parts = split_url(redact_url(text))
        text = unquote(parts.path) if parts.is_http else parts.path
    return Path(escape_undecodable(text))

"""Make text safe to print and to store: no URL credentials, and no bytes that are not UTF-8."""

import re

# In these schemes the part before "@" names a container or a repository, not a user.
_ADDRESSING_SCHEMES = ("abfs", "abfss", "az", "wasb", "wasbs", "github")
# The first alternative matches a password, which may hold a space or a slash. It must not match "host:port/".
_USERINFO = re.compile(r"""([\w+.-]+)://(?:[^\n/:@?]*:(?!\d+[/?]|:)[^\n@]*@(?:[^\s/?]*@)?|[^\s/?'"]*@)""")
# Libraries also quote a path without its scheme, so "?key=value" is removed wherever it occurs.
_QUERY = re.compile(r"""(?:(://[^\s?'"]*)\?|\?(?=[^\s'"]*=))[^\s'"]*""")
_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")


def remove_userinfo(text: str) -> str:
    """Remove `user:password@` and `token@` from every URL in `text`."""
    return _USERINFO.sub(lambda match: match[0] if match[1] in _ADDRESSING_SCHEMES else f"{match[1]}://", text)


def escape_undecodable(text: str) -> str:
    """Percent-encode the bytes of a file name that are not UTF-8, which Python represents as lone surrogates."""
    return _UNDECODABLE_BYTE.sub(lambda match: f"%{ord(match[0]) - 0xDC00:02X}", text)


def is_utf8(text: str) -> bool:
    return _UNDECODABLE_BYTE.search(text) is None


def sanitize_message(message: str) -> str:
    """Remove the credentials and query strings of the URLs in `message`, and escape undecodable bytes."""
    return escape_undecodable(_QUERY.sub(r"\1", remove_userinfo(message)))

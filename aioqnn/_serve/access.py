"""The server's rules of access: its bearer token, and which hosts and origins it accepts."""

import functools
import ipaddress
import re
import socket
from collections.abc import Iterable

from ..errors import InputError

_HOST = r"(?P<name>\[[0-9a-f:.]+\]|[a-z0-9_.*-]+)(?::(?P<port>[0-9]*|\*))?"
_HOST_AND_PORT = re.compile(_HOST)
_ORIGIN = re.compile(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://(?:{_HOST})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
#: Nobody can register a name below these in the public DNS.
_LOCAL_NAMES = ("localhost", "*.localhost", "*.local", "*.internal")
#: The pages of desktop apps. No web page can have such an origin.
_APP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")


class Access:
    """The server's bearer `token`, and the ``Host`` and ``Origin`` headers that it accepts.

    Local hosts and origins are always accepted. `origins` and `hosts` are the values of
    --allow-origin and --allow-host, which add to them, and a ``*`` in one matches any text. An
    empty token means that requests need none.
    """

    def __init__(
        self, token: str = "", origins: Iterable[str] = (), hosts: Iterable[str] = ()
    ) -> None:
        self.token = token
        self._origins = _any_of(map(_normalized_origin, origins))
        self._hosts = _any_of(
            [*_LOCAL_NAMES, socket.gethostname().lower(), *map(_normalized_host, hosts)]
        )

    def allows_host(self, header: str, own_address: str = "") -> bool:
        """Whether the server accepts a request whose ``Host`` header is `header`.

        It accepts this machine's own name, names that end in .localhost, .local or .internal, those
        given in --allow-host, names with no dot, and IP addresses that are not public. It also
        accepts `own_address`, the server's IP address on which the request arrived, and an empty
        header, which no browser sends. The port is ignored.
        """
        if not header:
            return True  # not a browser, since browsers always send Host
        if not (found := _HOST_AND_PORT.fullmatch(header.lower())):
            return False
        name = found["name"]
        if self._hosts.fullmatch(name.removesuffix(".")):
            return True
        if address := _address(name):
            return not address.is_global or address == _address(own_address)
        return "." not in name  # such as a container's name, or that of a gateway's upstream

    def allows_origin(self, header: str) -> bool:
        """Whether the server accepts a request whose ``Origin`` header is `header`.

        It accepts the sites given in --allow-origin, pages on localhost, and desktop apps.
        """
        origin = header.lower()
        if self._origins.fullmatch(origin):
            return True
        if not (found := _ORIGIN.fullmatch(origin)):
            return False  # "null" too, which any page gets from a sandboxed frame
        name = found["name"] or ""
        return found["scheme"] in _APP_SCHEMES or is_loopback(name) or name.endswith(".localhost")


def is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name.lower() == "localhost"


@functools.lru_cache(16)
def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """A regular expression that matches any of `patterns`, in which ``*`` stands for any text."""
    choices = (re.escape(pattern).replace(r"\*", ".*") for pattern in patterns)
    return re.compile("|".join(choices) or "(?!)")


def _normalized_origin(text: str) -> str:
    """Turn a value of --allow-origin into the form that browsers send in ``Origin``.

    The value may have been copied from an address bar, so it is put in lower case, and a final
    slash and a default port are dropped. Raises InputError unless it is an origin, ``*`` or
    ``null``.
    """
    origin = text.strip().lower()
    if origin in ("*", "null"):
        return origin
    found = _ORIGIN.fullmatch(origin.removesuffix("/"))
    if not found:
        raise InputError(
            f'--allow-origin got "{text}". Give a scheme and a host in ASCII, with no path, as in '
            "https://app.example.com or http://192.168.1.5:3000. Repeat the option for several."
        )
    return found[0].removesuffix(_DEFAULT_PORTS.get(found["scheme"], ""))


def _normalized_host(text: str) -> str:
    """Turn a value of --allow-host into a lower-case name with no port, or raise InputError."""
    host = text.strip().lower()
    found = _HOST_AND_PORT.fullmatch(f"[{host.strip('[]')}]" if _is_ipv6(host) else host)
    if not found:
        raise InputError(
            f'--allow-host got "{text}". Give a name in ASCII, with no scheme or path, as in '
            "npu.example.com. Repeat the option for several."
        )
    return found["name"].removesuffix(".")


def _is_ipv6(name: str) -> bool:
    return isinstance(_address(name), ipaddress.IPv6Address)

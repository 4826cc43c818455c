"""Under which names a server answers, and which web pages may call it.

Any page that its user opens can send requests to 127.0.0.1, and can read the replies if it makes its own name resolve
to that address. Browsers state the page's `Origin` and the `Host` that it asked for, and no page can forge either.
"""

import re
from collections.abc import Iterable, Mapping
from ipaddress import ip_address

ANY = "*"
_AUTHORITY = r"(?P<name>[a-z0-9._-]+|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_EVERY_ADDRESS = ("0.0.0.0", "[::]")  # A client that connects to one of these reaches its own machine.


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host.strip("[]").removeprefix("::ffff:"))
    except ValueError:
        return host.lower() == "localhost"
    return address.is_loopback


class Sites:
    def __init__(self, hosts: str | Iterable[str] = (), origins: str | Iterable[str] = ()) -> None:
        """`hosts` are further names of this server, and `origins` are other sites whose pages may call it."""
        self.origins = [_checked_origin(origin) for origin in as_list(origins)]
        self.hosts: list[str] = []
        for host in as_list(hosts):
            self.allow_host(host)

    def allow_host(self, host: str) -> None:
        """It takes effect at once, so a tunnel's name can be added after the server has started."""
        if host != ANY and _name_of(host) is None:
            raise ValueError(f"An allowed host should be a name, such as cosmos.example.com (got {host!r}).")
        self.hosts.append(host.lower())

    def refusal(self, method: str, headers: Mapping[str, str], local_address: str) -> str | None:
        """Why a request that arrived at `local_address` is refused, or None if it is not."""
        if is_loopback(local_address) and not self._is_own_host(headers.get("host", "localhost")):
            return "This server does not answer under that `Host`. If that is a reverse proxy's, pass --allow-host."
        if not self._is_from_allowed_page(method, headers):
            return "Pages of that `Origin` may not use this server. To let them, pass --allow-origin."
        return None

    def _is_own_host(self, host: str) -> bool:
        if ANY in self.hosts:
            return True
        name = _name_of(host)
        if name is None:
            return False
        return is_loopback(name) or name in _EVERY_ADDRESS or name in map(_name_of, self.hosts)

    def _is_from_allowed_page(self, method: str, headers: Mapping[str, str]) -> bool:
        site = headers.get("sec-fetch-site")
        if site == "same-origin":
            return True
        if "origin" in headers:
            return self._is_allowed_origin(headers["origin"], headers.get("host"))
        if site in (None, "none"):  # a program, or an address that the user typed
            return True
        follows_a_link = method == "GET" and headers.get("sec-fetch-mode") == "navigate"
        # An <img> or <video> element sends no Origin.
        referring_origin = "/".join(headers.get("referer", "").split("/")[:3])
        return follows_a_link or self._is_allowed_origin(referring_origin, headers.get("host"))

    def _is_allowed_origin(self, origin: str, host: str | None) -> bool:
        if ANY in self.origins or origin in self.origins:
            return True
        _, _, authority = origin.partition("://")
        return bool(authority) and (authority == host or authority in self.hosts)


def as_list(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _name_of(host: str) -> str | None:
    """The host without its port, or None if it is malformed."""
    match = re.fullmatch(_AUTHORITY, host.lower())
    return match["name"] if match else None


def _checked_origin(origin: str) -> str:
    """The origin as a browser writes it: in lower case, and without a final slash or the scheme's default port."""
    if origin == ANY:
        return origin
    scheme, _, authority = origin.lower().removesuffix("/").partition("://")
    if _name_of(authority) is None:
        raise ValueError(f"An allowed origin is a scheme and a host, such as http://localhost:3000 (got {origin!r}).")
    return f"{scheme}://{authority.removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"

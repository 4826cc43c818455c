"""What the commands that open a port have in common."""

import sys

_LOOPBACK = ("127.0.0.1", "localhost", "::1", "[::1]")


def is_loopback(host: str) -> bool:
    return host in _LOOPBACK


def require_port(port: int | None) -> None:
    if port is not None and not 0 < port < 2**16:
        raise ValueError(f"--port should be from 1 to 65535 (got {port}).")


def warn_of_open_access(subject: str, flag: str) -> None:
    print(f"omni: warning: anyone who can reach {subject} can use it. See {flag}.", file=sys.stderr)

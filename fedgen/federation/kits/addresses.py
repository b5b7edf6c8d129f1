"""Host names, IP addresses and ports."""

import ipaddress
import re
from contextlib import suppress

from fedgen.errors import FedgenError

_LABEL = r"(?!-)[a-z0-9_-]{1,63}(?<!-)"
# A last label that is a number would be read as a mistyped or abbreviated IPv4 address.
_DNS_NAME = re.compile(rf"(?=.{{1,253}}$)({_LABEL}\.)*(?!(\d+|0x[0-9a-f]*)$){_LABEL}")
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})")


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def canonical(text: str) -> str | None:
    """A host as certificates spell it, or None if it is neither a DNS name nor an IP address."""
    text = text.strip().lower()
    if "%" not in text and (address := ip_address(re.sub(r"^\[(.*)\]$", r"\1", text))):
        return str(address)
    with suppress(UnicodeError):
        name = text.removesuffix(".").encode("idna").decode()
        if _DNS_NAME.fullmatch(name):
            return name
    return None


def public_host(text: str) -> str:
    """A host that a site can dial."""
    host = canonical(text)
    if host is None:
        raise FedgenError(
            f"{text[:80]!r} is not a host; give a DNS name or an IP address alone, with no scheme or port."
        )
    if (address := ip_address(host)) and (address.is_unspecified or address.is_multicast):
        raise FedgenError(
            f"No site can dial {host}; give the name or address by which they reach the server."
        )
    return host


def split(text: str, default_port: int) -> tuple[str, int]:
    """The parts of HOST, HOST:PORT or [IPV6]:PORT."""
    both = _WITH_PORT.fullmatch(text.strip())
    host, port = (canonical(both[1]), int(both[2])) if both else (canonical(text), default_port)
    if host is None or port > 65535:
        raise FedgenError(f"{text[:80]!r} is not an address; write HOST or HOST:PORT, such as [::1]:8443.")
    return host, port


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    if address := ip_address(host):
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host == "localhost" or host.endswith(".localhost")

"""People paste `doctor`'s report in public, and other libraries' errors quote paths, addresses and credentials."""

import os
import re
import socket
from pathlib import Path

import psutil

_SECRET_VARIABLE = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH", re.IGNORECASE)
_SHORTEST_SECRET = 8  # such a name may also hold a switch or a count
_PRIVATE = {
    r"\b\w+://[^\s'\"]+": "<url>",
    r"(?<![\w.>])[~.]*/(?:[^\s/'\"]+/)+": "<folder>/",
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b": "<address>",
    r"\[[0-9a-f]*(?::[0-9a-f]*){2,}(?:%\w+)?\]": "<address>",
}


def anonymous(text: str) -> str:
    for variable, value in os.environ.items():
        if _SECRET_VARIABLE.search(variable) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    for pattern, label in _PRIVATE.items():
        text = re.sub(pattern, label, text)
    host = socket.gethostname()
    users = (psutil.Process().username(), os.getenv("USER"), os.getenv("SUDO_USER"), Path(os.getenv("HOME", "")).name)
    for label, names in {"<host>": (host, host.partition(".")[0]), "<user>": users}.items():
        for name in filter(None, names):
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", label, text)
    return text

"""Reading and writing the version numbers of packages and of macOS."""

from __future__ import annotations

import re

Version = tuple[int, ...]


def parse_version(text: str) -> Version:
    """Return the first three numbers, so that "2.4" equals "2.4.0". A pre-release counts as its release."""
    release = re.split(r"[^\d.]", text, maxsplit=1)[0]
    return (*map(int, filter(None, release.split("."))), 0, 0, 0)[:3]


def version_text(version: Version) -> str:
    return ".".join(map(str, version))

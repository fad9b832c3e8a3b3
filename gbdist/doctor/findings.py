"""What a check gives: it yields lines for the report, or raises an error with a remedy."""

from collections.abc import Iterator

Findings = Iterator[str]


class Problem(Exception):
    """Something that the user should fix."""

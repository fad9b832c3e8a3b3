"""Signs that valid input does not mean what the user thinks. No check changes a result."""


class DataWarning(UserWarning):
    """The data is valid, but was probably misread: numbers as text, say, or rows out of order."""

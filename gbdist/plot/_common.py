"""What the plots share: their axes, their colours, and the handling of names."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE = "#1f6feb"
GREY = "#8c959f"
# For any text that a user chose: matplotlib would otherwise read `$...$` as a formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def open_axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    """`ax`, or else new axes in a figure of that many inches."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ImportError("gbdist.plot needs matplotlib: pip install matplotlib.") from error
    _, ax = pyplot.subplots(figsize=(width, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def shorten(text: str, length: int = 32) -> str:
    """One line of at most `length` characters. Names often differ at the end, so that is kept."""
    text = "".join(each if each.isprintable() else " " for each in text)
    tail = length // 3
    return text if len(text) <= length else f"{text[: length - tail - 1]}…{text[-tail:]}"


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> None:
    if not (
        isinstance(value, int | np.integer) and low <= value <= (value if high is None else high)
    ):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}.")

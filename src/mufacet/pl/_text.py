"""Users' names as plot text: literal, and short enough to leave room for the data."""

from collections.abc import Iterable, Sequence

from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

LEGEND_ROWS = 20
_WIDTH = 32
# Of capitals and digits, which genes' names are made of.
_EM_PER_CHARACTER = 0.68


def label(name: object, width: int = _WIDTH) -> str:
    """Turn a name into text that matplotlib draws literally, cut in the middle if longer than ``width``."""
    text = str(name)
    if len(text) > width:
        tail = (width - 1) // 3
        text = f"{text[: width - 1 - tail]}…{text[len(text) - tail :]}"
    return text.replace("$", r"\$")


def labels(names: Iterable[object], width: int = _WIDTH) -> list[str]:
    """Apply :func:`label` to names, cutting them less if that would make different names look alike."""
    texts = [str(name) for name in names]
    while len({label(text, width) for text in texts}) < len(set(texts)):
        width += 8
    return [label(text, width) for text in texts]


def inches(texts: Iterable[str], font_size: float = 8) -> float:
    """Estimate the length of the longest of some labels, to size a figure."""
    return max(map(len, texts), default=0) * _EM_PER_CHARACTER * font_size / 72


def legend_inches(names: Sequence[object]) -> float:
    """Estimate the width of the :func:`legend` of these names."""
    return (inches(labels(names)) + 0.4) * -(-len(names) // LEGEND_ROWS)


def legend(ax: Axes, names: Sequence[object], colors: Sequence[ColorType], title: object = None) -> Legend:
    """Put a legend of coloured dots to the right of the axes, in columns if it is long."""
    handles = [Line2D([], [], marker="o", markersize=5, linestyle="", color=color) for color in colors]
    drawn = ax.legend(
        handles,
        [""] * len(handles),
        title=None if title is None else label(title),
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        ncols=-(-len(handles) // LEGEND_ROWS),
        frameon=False,
        fontsize=8,
        title_fontsize=8,
        labelspacing=0.3,
        handlelength=1.6,
        handletextpad=0.1,
        columnspacing=0.5,
    )
    # Set afterwards, because matplotlib before 3.10 drops entries that start with an underscore.
    for text, name in zip(drawn.get_texts(), labels(names), strict=True):
        text.set_text(name)
    return drawn

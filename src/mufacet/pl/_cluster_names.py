"""Clusters' numbers, written on their cells."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.patheffects import withStroke
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from mufacet.pl._text import label

_NEARBY = 30
# The share of the picture's width that a name covers.
_NAME_WIDTH = 0.03
# Where a name may stand, in points from its cell, in the order of preference.
_OFFSETS = [(0, 0), (0, 7), (0, -8), (9, 0), (-9, 0)]


class _Name(Annotation):
    """A name that gives way to the ``earlier`` ones. That is settled at each draw, when the panel's size is known."""

    def __init__(self, text: str, xy: Any, offsets: list[tuple[int, int]], earlier: list["_Name"], panel: Bbox) -> None:
        super().__init__(text, xy, offsets[0], textcoords="offset points", ha="center", va="center", fontsize=8)
        self.set(fontweight="bold", path_effects=[withStroke(linewidth=2.5, foreground="white")], in_layout=False)
        self.offsets, self.earlier, self.panel = offsets, earlier, panel
        self.box: Bbox | None = None

    def draw(self, renderer: RendererBase) -> None:
        taken = [name.box for name in self.earlier if name.box is not None]
        self.box = None
        for offset in self.offsets if self.get_visible() else ():
            self.xyann = offset
            box = self.get_window_extent(renderer).padded(self.figure.dpi / 100)
            if not box.count_overlaps(taken) and self.panel.y0 <= box.y0 and box.y1 <= self.panel.y1:
                self.box = box
                super().draw(renderer)
                return


def name_clusters(ax: Axes, points: np.ndarray, codes: np.ndarray, names: pd.Index) -> None:
    """Write each name on the cell nearest to its cluster's median, which may itself lie between islands."""
    sizes = np.bincount(codes[codes >= 0], minlength=1)
    x, y = np.ascontiguousarray(points.T)
    reach = _NAME_WIDTH / 2 * max(np.ptp(x), np.ptp(y))
    written: list[_Name] = []
    for code in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]:
        own = points[codes == code]
        center = own[np.abs(own - np.median(own, axis=0)).sum(axis=1).argmin()]
        n_nearby, share = min(len(own), _NEARBY), len(own) / len(points)
        nearby = np.argpartition(np.abs(x - center[0]) + np.abs(y - center[1]), n_nearby - 1)[:n_nearby]
        # A cluster that is mixed with the others has no place to call its own.
        if np.mean(codes[nearby] == code) >= min(0.6, 0.2 + 2 * share):
            # A name would hide a compact cluster, so it goes beside it.
            beside = np.median(np.abs(own - center).max(axis=1)) < reach
            written.append(_Name(label(names[code]), center, _OFFSETS[int(beside) :], written.copy(), ax.bbox))
    # Among groups that are mixed, such as batches, one that leads somewhere by chance would look like a cluster.
    if 2 * len(written) >= np.count_nonzero(sizes):
        for name in written:
            ax.add_artist(name).set_clip_on(False)

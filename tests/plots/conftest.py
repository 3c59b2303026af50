"""Finding the labels of a figure that collide, are cut off, or stand on another panel."""

from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

# Boxes include the font's leading, so lines of text may share this many pixels and still be apart.
SLACK = 0.5


def drawn_texts(figure):
    """List the texts that a draw puts on the canvas; a figure also holds spare ticks and hidden names."""
    figure.draw_without_rendering()
    texts, draw = [], Text.draw

    def record(text, renderer):
        if text.get_visible() and text.get_text().strip():
            texts.append(text)
        draw(text, renderer)

    with patch.object(Text, "draw", record):
        figure.draw(figure.canvas.get_renderer())
    return list(dict.fromkeys(texts))


def outline(text):
    """Give the text's own rectangle, turned as it is. That of an annotation leaves out its arrow."""
    box, angle = Text.get_window_extent(text), text.get_rotation()
    text.set_rotation(0)
    half = Text.get_window_extent(text).size / 2 - SLACK
    text.set_rotation(angle)
    turn = Affine2D().rotate_deg(angle).translate(*box.get_points().mean(axis=0))
    return Path(turn.transform(half * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)])), closed=True)


def label_faults(figure):
    texts = drawn_texts(figure)
    shapes = [outline(text) for text in texts]
    boxes = [shape.get_extents() for shape in shapes]
    low, high = (np.array([box.get_points()[end] for box in boxes]).reshape(-1, 2) for end in (0, 1))
    touching = np.triu(((low[:, None] < high) & (high[:, None] > low)).all(axis=2), 1)
    found = [
        f"{texts[i].get_text()!r} overlaps {texts[j].get_text()!r}"
        for i, j in np.argwhere(touching)
        if shapes[i].intersects_path(shapes[j])
    ]
    own = {ax: set(ax.findobj(Text)) for ax in figure.axes}
    for text, box in zip(texts, boxes):
        if not all(figure.bbox.padded(1).contains(*corner) for corner in box.corners()):
            found.append(f"{text.get_text()!r} leaves the figure")
        frames = [ax.bbox.bounds for ax in figure.axes if text in own[ax]]
        if any(ax.bbox.overlaps(box) for ax in figure.axes if ax.bbox.bounds not in frames):
            found.append(f"{text.get_text()!r} stands on another panel")
    return found


@pytest.fixture
def faults():
    return label_faults


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")

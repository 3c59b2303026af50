from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from mufacet import _keys
from mufacet._biology.selection import categories
from mufacet._data.lookup import Data, get_embedding
from mufacet._scmnmf.results import Wanted, choose_factors, stored_result
from mufacet.pl._canvas import finish, panels
from mufacet.pl._colors import palette
from mufacet.pl._text import inches, label, labels, legend

MAX_GROUPS = 200


def factors(
    data: Data,
    *,
    key: str = _keys.SCMNMF,
    groupby: str | None = None,
    factors: Wanted | None = None,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
) -> list[Axes] | None:
    """Show which cells use each scMNMF factor, and how much of each modality it explains.

    Parameters
    ----------
    data
        Cells on which :func:`~mufacet.tl.scmnmf` was run.
    key
        The key of that result.
    groupby
        The ``obs`` column in whose groups the scores are averaged. By default the clusters.
    factors
        The names or numbers, counting from 1, of the factors to show. By default all.
    ax
        Two axes to draw on.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes of the mean scores and of the variance explained, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=0)
    >>> model = mf.tl.scmnmf(mdata, n_clusters=4, n_factors=5)
    >>> usage, variance = mf.pl.factors(mdata, groupby="cell_type", show=False)
    >>> usage.images[0].get_array().shape
    (5, 4)
    """
    explained = stored_result(data, key)["variance_explained"]
    chosen = list(explained.index) if factors is None else choose_factors(explained.index, factors)
    groups = categories(data, groupby or key, MAX_GROUPS).remove_unused_categories()
    scores = pd.DataFrame(get_embedding(data, _keys.embedding(key)), columns=explained.index)[chosen]
    means = scores.groupby(groups, observed=True).mean().to_numpy().T
    names = labels(groups.categories)
    size = max(3.6, 1.8 + 0.16 * len(names)), max(2.6, 1.0 + 0.17 * len(chosen)) + inches(names)
    axes = usage, variance = panels(ax, 2, size)
    rows, numbers = np.arange(len(chosen)), [name.removeprefix("factor_") for name in chosen]

    relative = means / means.max(1, keepdims=True).clip(min=1e-12)
    image = usage.imshow(relative, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    usage.figure.colorbar(image, ax=usage, shrink=0.6, label="Mean score, relative to the highest")
    usage.set_xticks(range(len(names)), names, fontsize=8, rotation=90 if max(map(len, names)) > 2 else 0)
    usage.set(xlabel=label(groupby or key), ylabel="Factor")

    colors, height = palette(explained.shape[1]), 0.8 / explained.shape[1]
    for position, (modality, color) in enumerate(zip(explained.columns, colors)):
        variance.barh(
            rows - 0.4 + position * height, explained.loc[chosen, modality], height, align="edge", color=color
        )
    legend(variance, [f"{modality} ({total:.1%} in all)" for modality, total in explained.sum().items()], colors)
    variance.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
    variance.set(xlabel="Variance explained", ylim=usage.get_ylim())
    for each in axes:
        each.set_yticks(rows, numbers, fontsize=8)
    return finish(axes, show)

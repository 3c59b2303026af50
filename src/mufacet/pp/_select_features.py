from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mufacet._checks import check_count
from mufacet._data.counts import Layer
from mufacet._data.lookup import Data
from mufacet._data.reading import read_dataset
from mufacet._data.sources import Modalities
from mufacet._embedding import features
from mufacet._results.features import field_of, write_by_feature
from mufacet._results.writer import Writer
from mufacet._runtime.devices import computing


def select_features(
    mdata: Data,
    *,
    n_top: int | Mapping[str, int] | None = None,
    modalities: Modalities = None,
    layer: Layer = None,
    random_state: int = 0,
    key_added: str = "highly_variable",
) -> None:
    """Mark the features that the models would train on, so that you can see or edit the choice.

    Peaks are ranked by the number of cells in which they are open, and genes and proteins by their variance beyond
    Poisson noise. Features seen in fewer than three cells are left out. The models do this themselves unless
    ``var["highly_variable"]`` exists, which they then follow.

    Parameters
    ----------
    mdata
        Raw counts.
    n_top
        How many features to keep, or a mapping from modality to that. By default 3,000 genes, 50,000 peaks and
        1,000 proteins.
    modalities, layer
        Which modalities to use and where their counts are, as in :meth:`mufacet.SCMCS.setup_mudata`.
    random_state
        The seed of the sample that is used where there are more cells than a model fits at once.
    key_added
        The name of the column, which replaces an earlier one of this function, but not scanpy's or your own.

    Returns
    -------
    Nothing. With the default key it writes:

    ``mdata[modality].var["highly_variable"]``
        Whether each feature is selected.
    ``uns["highly_variable"]``
        ``params``.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=200)
    >>> mf.pp.select_features(mdata, n_top={"rna": 50})
    >>> int(mdata["rna"].var["highly_variable"].sum())
    50
    """
    with Writer(mdata, "pp.select_features", key_added, extend=True) as writer, computing():
        dataset = read_dataset(mdata, modalities=modalities, layer=layer, drop_empty=True, copy=False)
        writer.claim(*(field_of(dataset, name, "var", key_added) for name in dataset.present))
        asked = n_top if isinstance(n_top, Mapping) else {} if n_top is None else dict.fromkeys(dataset.kinds, n_top)
        numbers = {name: features.N_FEATURES[kind] for name, kind in dataset.kinds.items()}
        for name, number in asked.items():
            check_count("n_top", number)
            numbers[dataset.resolve(name)] = number
        for name, counts in dataset.sample(dataset.sample_size(), random_state).counts.items():
            sums = features.tally(counts, features.max_share(counts))
            selected = np.zeros(counts.matrix.shape[1], dtype=bool)
            selected[features.select_features(replace(counts, preferred=None), sums, numbers[name])] = True
            write_by_feature(writer, dataset, name, selected)
        writer.result({"n_top": numbers, "layer": layer, "random_state": random_state})

"""Paired counts with planted structure."""

from collections.abc import Iterator, Sequence
from os import PathLike
from typing import NamedTuple

import anndata as ad
import h5py
import mudata as md
import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix, vstack

from mufacet._runtime.threads import read_ahead
from mufacet.datasets._counts import CountModel

_CHUNK_CELLS = 10_000
_MAX_THREADS = 16
_STATE_STRENGTH = 0.7
_BATCH_LOG_FOLD_SD = 0.35


class _Assay(NamedTuple):
    depth: float  # the median total of a cell, over the square root of the number of features
    abundance_sd: float
    inverse_dispersion: float
    marker_share: float
    marker_log_fold: float


_ASSAYS = {
    "rna": _Assay(20, 1.2, 3, 0.08, 1.3),
    "atac": _Assay(6, 0.7, 10, 0.08, 1.4),
    "adt": _Assay(300, 0.6, 6, 0.15, 1.6),
}


def simulate(
    n_cells: int = 1000,
    *,
    n_genes: int = 500,
    n_peaks: int = 2000,
    n_proteins: int = 20,
    n_types: int = 4,
    n_states: int | Sequence[int] = 2,
    n_batches: int = 1,
    state_modalities: Sequence[str | Sequence[str]] | None = None,
    noise_modalities: Sequence[str] = (),
    rare_fraction: float | None = None,
    type_effect: float = 1.0,
    state_effect: float = 1.0,
    batch_effect: float = 1.0,
    depth: float = 1.0,
    dropout: float = 0.1,
    path: str | PathLike[str] | None = None,
    random_state: int = 0,
) -> md.MuData:
    """Simulate paired RNA, ATAC and protein counts with planted cell types, states and batches.

    Counts are negative binomial. Each type and each state raises its own marker features, and each batch
    moves every feature a little. Types, states and batches are independent of one another and of unequal
    size, and a cell's depth is log-normal and correlated between modalities.

    Parameters
    ----------
    n_cells
        Number of cells.
    n_genes, n_peaks, n_proteins
        Number of features in ``"rna"``, ``"atac"`` and ``"adt"``; 0 leaves the modality out.
    n_types
        Number of cell types.
    n_states
        Number of states, or one number for each of several independent state facets; 1 plants none.
    n_batches
        Number of batches.
    state_modalities
        For each state facet, the modality or modalities that show it: ``["atac"]``, or
        ``[["rna", "adt"], "atac"]`` for two facets. By default all do.
    noise_modalities
        Modalities that show neither type nor state.
    rare_fraction
        The share of cells in the last type, to plant a rare one.
    type_effect, state_effect, batch_effect
        Multipliers of the log fold changes. At 1, states are weaker than types.
    depth
        Multiplier of every cell's total counts.
    dropout
        Probability that an RNA or ATAC entry is lost.
    path
        Write the cells to this ``.h5mu`` file, a chunk at a time, and open it in backed mode.
    random_state
        Seed.

    Returns
    -------
    Sparse float32 counts, with

    ``obs["cell_type"]``, ``obs["state"]``, ``obs["batch"]``
        The planted labels. Further state facets are ``obs["state_2"]`` and so on.
    ``mdata[mod].varm[f"{label}_effect"]``
        The planted log fold changes, features by levels, for each of those labels.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_peaks=0, n_states=[2, 3])
    >>> {name: adata.shape for name, adata in mdata.mod.items()}
    {'rna': (200, 500), 'adt': (200, 20)}
    >>> list(mdata.obs.columns)
    ['cell_type', 'state', 'state_2', 'batch']
    """
    sizes = {name: n for name, n in zip(_ASSAYS, (n_genes, n_peaks, n_proteins)) if n}
    states = {f"state_{i + 1}" if i else "state": int(n) for i, n in enumerate(np.atleast_1d(np.asarray(n_states)))}
    n_levels = {"cell_type": n_types, **states, "batch": n_batches}
    if not sizes or min(n_cells, *sizes.values(), *n_levels.values()) < 1:
        raise ValueError("Simulate at least one cell, modality, type, state and batch.")
    if not 0 <= dropout < 1 or depth <= 0:
        raise ValueError(f"dropout must be in [0, 1) and depth positive, not {dropout} and {depth}.")
    if rare_fraction is not None and not (0 < rare_fraction < 1 and n_types > 1):
        raise ValueError("rare_fraction must lie between 0 and 1, and needs at least two types.")
    carriers = _state_carriers(list(states), state_modalities, list(sizes), noise_modalities)

    rng = np.random.default_rng(random_state)
    shares = {label: np.geomspace(1, 0.3 if label == "cell_type" else 0.7, n) for label, n in n_levels.items()}
    if rare_fraction is not None:
        shares["cell_type"][-1] = shares["cell_type"][:-1].sum() * rare_fraction / (1 - rare_fraction)
    labels = {label: _shuffled_codes(n_cells, share, rng) for label, share in shares.items()}
    shared_log_depth = rng.normal(0, 0.3, n_cells)

    cell_names = pd.Index([f"cell_{i:0{len(str(n_cells))}}" for i in range(n_cells)])
    modalities, chunks = {}, {}
    for (name, n_features), own_rng in zip(sizes.items(), rng.spawn(len(sizes))):
        assay = _ASSAYS[name]
        strengths = {"cell_type": type_effect}
        strengths |= {label: _STATE_STRENGTH * state_effect * (name in carriers[label]) for label in states}
        effects = {
            label: _marker_effects(n_levels[label], n_features, assay, own_rng)
            * strength
            * (name not in noise_modalities)
            for label, strength in strengths.items()
        }
        batch_sd = _BATCH_LOG_FOLD_SD * batch_effect * (n_batches > 1)
        effects["batch"] = batch_sd * own_rng.standard_normal((n_batches, n_features))
        log_abundance = own_rng.normal(0, assay.abundance_sd, n_features)
        model = CountModel(log_abundance, effects, assay.inverse_dispersion, 0 if name == "adt" else dropout)
        totals = depth * assay.depth * n_features**0.5 * np.exp(shared_log_depth + own_rng.normal(0, 0.25, n_cells))
        chunks[name] = _chunks(model, labels, totals, own_rng)
        modalities[name] = ad.AnnData(
            vstack(list(chunks[name]), format="csr") if path is None else csr_matrix((n_cells, n_features)),
            obs=pd.DataFrame(index=cell_names),
            var=pd.DataFrame(index=_feature_names(name, n_features)),
            varm={f"{label}_effect": effect.T.astype(np.float32) for label, effect in effects.items()},
        )

    obs = pd.DataFrame(index=cell_names)
    for label, codes in labels.items():
        prefix = label.removeprefix("cell_").split("_")[0]
        obs[label] = pd.Categorical.from_codes(codes, [f"{prefix}_{i}" for i in range(n_levels[label])])
    mdata = md.MuData(modalities)
    mdata.obs = obs
    return mdata if path is None else _write_backed(mdata, chunks, path)


def _state_carriers(
    states: list[str], chosen: Sequence[str | Sequence[str]] | None, present: list[str], noise: Sequence[str]
) -> dict[str, list[str]]:
    if chosen is None:
        chosen = [present] * len(states)
    if len(chosen) != len(states):
        raise ValueError(
            f"state_modalities needs a list with one entry for each of the {len(states)} state facets; "
            "write [['rna', 'adt']] for one facet that shows in two modalities."
        )
    carriers = {label: [names] if isinstance(names, str) else list(names) for label, names in zip(states, chosen)}
    if unknown := set(noise).union(*carriers.values()) - set(present):
        raise ValueError(f"{sorted(unknown)} are not among the simulated modalities {present}; give a list of names.")
    return carriers


def _shuffled_codes(n_cells: int, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give each level its exact share of cells, so that a rare one cannot vanish by chance."""
    return rng.permutation(np.searchsorted(np.cumsum(shares) / shares.sum(), (np.arange(n_cells) + 0.5) / n_cells))


def _marker_effects(n_levels: int, n_features: int, assay: _Assay, rng: np.random.Generator) -> np.ndarray:
    effects = np.zeros((n_levels, n_features))
    if n_levels > 1:
        n_markers = max(1, round(assay.marker_share * n_features))
        # Levels take their markers in turn from one shuffled list, so they overlap only once it runs out.
        markers = np.resize(rng.permutation(n_features), (n_levels, n_markers))
        np.put_along_axis(effects, markers, assay.marker_log_fold * rng.uniform(0.6, 1.4, markers.shape), axis=1)
    return effects


def _feature_names(modality: str, n_features: int) -> list[str]:
    if modality != "atac":
        return [f"{'gene' if modality == 'rna' else 'protein'}_{i}" for i in range(n_features)]
    chromosome, place = np.divmod(np.arange(n_features), -(-n_features // 22))
    return [f"chr{c + 1}:{start}-{start + 500}" for c, start in zip(chromosome, 10_000 * (place + 1))]


def _chunks(
    model: CountModel, labels: dict[str, np.ndarray], totals: np.ndarray, rng: np.random.Generator
) -> Iterator[csr_matrix]:
    """Draw the chunks side by side, each from a generator of its own."""
    generators = [rng, *rng.spawn((len(totals) - 1) // _CHUNK_CELLS)]

    def draw(number: int) -> csr_matrix:
        rows = slice(number * _CHUNK_CELLS, (number + 1) * _CHUNK_CELLS)
        return model.draw({label: codes[rows] for label, codes in labels.items()}, totals[rows], generators[number])

    return read_ahead(draw, range(len(generators)), _MAX_THREADS)


def _write_backed(mdata: md.MuData, chunks: dict[str, Iterator[csr_matrix]], path: str | PathLike[str]) -> md.MuData:
    mdata.write(path)
    with h5py.File(path, "r+") as file:
        for name, blocks in chunks.items():
            modality = file["mod"][name]
            ad.io.write_elem(modality, "X", next(blocks), dataset_kwargs={"indptr_dtype": "int64", "chunks": True})
            for block in blocks:
                ad.io.sparse_dataset(modality["X"]).append(block)
    return md.read_h5mu(path, backed=True)

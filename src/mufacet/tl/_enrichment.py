from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd

from mufacet._biology.enrichment import membership, over_representation
from mufacet._biology.gene_lists import Genes, eligible_genes, gene_lists, other_names, pooled
from mufacet._biology.selection import readable_names, source_of
from mufacet._data.lookup import Data
from mufacet._data.names import find_features
from mufacet._io.gene_sets import GeneSets, read_gene_sets
from mufacet._io.tables import examples
from mufacet._results.writer import Writer
from mufacet._runtime.log import logger


def enrichment(
    data: Data,
    gene_sets: GeneSets,
    *,
    genes: Genes = "markers",
    n_top: int | None = 100,
    direction: Literal["up", "down"] | None = None,
    background: Iterable[str] | None = None,
    min_size: int = 3,
    max_size: int | None = 500,
    modality: str | None = None,
    key_added: str | None = "enrichment",
) -> pd.DataFrame:
    """Test lists of genes for over-represented gene sets, by the hypergeometric test.

    Parameters
    ----------
    data
        The cells, whose measured genes are the background.
    gene_sets
        A GMT file (GO, KEGG, Enrichr's or any other), a mapping from terms to genes, or a table with the columns term
        and gene. Genes may be named by symbol or identifier, in any letter case.
    genes
        The key of stored markers, "differential_expression" for its significant genes, a table such as that of
        :func:`~mufacet.tl.informative_features`, a list of genes, or a mapping from names to lists.
    n_top
        How many of each group's genes to take from a table.
    direction
        Whether to take the rises or the falls of a table. By default the rises, if it has any.
    background
        The genes that could have been listed, if not all that were measured or, across donors, tested in the group.
    min_size, max_size
        Only sets with this many genes in the background are tested.
    modality
        The modality whose features are genes, if it is not evident.
    key_added
        Where the result is stored; ``None`` stores nothing.

    Returns
    -------
    One row for each ``group`` and ``term`` that share a gene, best first, with ``overlap``, ``set_size``, ``n_genes``
    (all counted within the background), ``fold_enrichment``, ``pvalue``, ``pvalue_adj`` (Benjamini-Hochberg, over
    all sets tested for the group) and ``genes``.

    ``uns[key_added]["table"]``, ``uns[key_added]["params"]``
        That table, and the parameters.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(100)
    >>> names = mdata["rna"].var_names
    >>> table = mf.tl.enrichment(mdata, {"first": names[:20], "last": names[-20:]}, genes=names[:10])
    >>> table[["term", "overlap", "fold_enrichment"]]
        term  overlap  fold_enrichment
    0  first       10             25.0
    """
    writer = Writer(data, "tl.enrichment", key_added)
    lists = gene_lists(data, genes, modality, n_top, direction)
    if background is None:
        var, tested = source_of(data, "rna", modality).var, eligible_genes(data, genes, modality)
    else:
        var, tested = other_names(data, pd.Index(list(background)).astype(str), modality), {}
    var, listed = var[~var.index.duplicated()], pooled(lists)
    position = pd.Series(find_features(listed, var), listed)
    if (position < 0).all():
        raise ValueError(f"None of the genes {examples(listed)} is in the background {examples(var.index)}.")
    if (position < 0).any():
        absent = listed[position < 0]
        logger.warning("Leaving out %d genes that are not in the background: %s.", len(absent), examples(absent))

    with writer:
        sets = read_gene_sets(gene_sets)
        matrix, terms, symbols = membership(sets, var), pd.Index(list(sets)), readable_names(var)
        tables, used = {}, np.zeros(len(terms), dtype=bool)
        for group, names in lists.items():
            own = np.flatnonzero(var.index.isin(tested[group])) if group in tested else np.arange(len(var))
            members = matrix[:, own] if group in tested else matrix
            sizes = np.diff(members.indptr)
            fits = (sizes >= max(min_size, 1)) & (sizes <= (max_size or np.inf))
            drawn = np.flatnonzero(np.isin(own, position[names]))
            if fits.any():
                tables[group] = over_representation(members[fits], terms[fits], symbols[own], drawn)
            used |= fits
        if not tables:
            raise ValueError(
                f"No set has between {min_size} and {max_size} genes in the background; they have {sizes.min()} to "
                f"{sizes.max()}. Change `min_size` or `max_size`. A GMT file has one line a set, not one a gene."
            )
        table = pd.concat(tables, names=["group"]).reset_index("group").reset_index(drop=True)
        params = {"n_top": n_top, "min_size": min_size, "max_size": max_size, "n_background": len(var)}
        writer.result({**params, "n_sets": used.sum(), "direction": direction}, table=table)
    return table

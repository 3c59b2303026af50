from collections.abc import Iterable

import numpy as np
import pandas as pd

from mufacet._biology.enrichment import membership, over_representation
from mufacet._biology.selection import Genes, gene_lists, pooled, source_of
from mufacet._data.lookup import Data
from mufacet._io.gene_sets import GeneSets, read_gene_sets
from mufacet._io.tables import examples, match_names
from mufacet._results.writer import Writer
from mufacet._runtime.log import logger


def enrichment(
    data: Data,
    gene_sets: GeneSets,
    *,
    genes: Genes = "markers",
    n_top: int | None = 100,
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
        A GMT file (GO, KEGG or any other), gzipped or not, a mapping from terms to genes, or a DataFrame with the
        columns term and gene. Letter case is ignored.
    genes
        The key of stored markers, a table such as that of :func:`~mufacet.tl.informative_features`, a list of genes,
        or a mapping from names to lists.
    n_top
        How many of each group's genes to take from a table.
    background
        The genes that could have been listed, if not all that were measured.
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
    lists = gene_lists(data, genes, modality, n_top)
    measured = source_of(data, "rna", modality).var.index if background is None else pd.Index(list(background))
    measured = measured.astype(str).unique()
    listed = pooled(lists)
    position = pd.Series(match_names(listed, measured), listed)
    if (position < 0).all():
        raise ValueError(f"None of the genes {examples(listed)} is in the background {examples(measured)}.")
    if (position < 0).any():
        absent = listed[position < 0]
        logger.warning("Leaving out %d genes that are not in the background: %s.", len(absent), examples(absent))

    with writer:
        sets = read_gene_sets(gene_sets)
        matrix = membership(sets, measured)
        sizes = np.diff(matrix.indptr)
        tested = (sizes >= max(min_size, 1)) & (sizes <= (max_size or np.inf))
        if not tested.any():
            raise ValueError(
                f"No set has between {min_size} and {max_size} genes in the background; they have {sizes.min()} to "
                f"{sizes.max()}. Change `min_size` or `max_size`. A GMT file has one line a set, not one a gene."
            )
        matrix, terms = matrix[tested], pd.Index(list(sets))[tested]
        tables = {
            group: over_representation(matrix, terms, measured, np.setdiff1d(position[names], [-1]))
            for group, names in lists.items()
        }
        table = pd.concat(tables, names=["group"]).reset_index("group").reset_index(drop=True)
        params = {"n_top": n_top, "min_size": min_size, "max_size": max_size, "n_background": len(measured)}
        writer.result(params | {"n_sets": len(terms)}, table=table)
    return table

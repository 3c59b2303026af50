"""The over-representation of gene sets in lists of genes."""

from collections.abc import Mapping
from itertools import chain

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from scipy.stats import false_discovery_control, hypergeom

from mufacet._data.names import find_features
from mufacet._io.tables import examples


def membership(sets: Mapping[str, list[str]], background: pd.DataFrame) -> csr_matrix:
    """Return sets by background genes, 1 where a set holds a gene."""
    names = list(chain.from_iterable(sets.values()))
    genes = find_features(names, background)
    found = genes >= 0
    if not found.any():
        raise ValueError(
            f"No gene of the sets {examples(names)} is among the measured genes {examples(background.index)}. "
            "Use sets of the same species and the same kind of identifier."
        )
    rows = np.repeat(np.arange(len(sets)), [len(members) for members in sets.values()])
    return csr_matrix((np.ones(found.sum()), (rows[found], genes[found])), shape=(len(sets), len(background))).sign()


def over_representation(sets: csr_matrix, terms: pd.Index, background: pd.Index, genes: np.ndarray) -> pd.DataFrame:
    """Test every set against the genes at these positions; list those that hold any, most significant first."""
    hits = sets[:, genes]
    hits.sort_indices()
    overlap, size = np.diff(hits.indptr), np.diff(sets.indptr)
    # Thousands of sets share few pairs of overlap and size.
    distinct, pair = np.unique([overlap, size], axis=1, return_inverse=True)
    pvalues = hypergeom.sf(distinct[0] - 1, len(background), distinct[1], len(genes))[pair.ravel()]
    names = background[genes[hits.indices]].tolist()
    table = pd.DataFrame(
        {
            "term": terms,
            "overlap": overlap,
            "set_size": size,
            "n_genes": len(genes),
            "fold_enrichment": overlap * len(background) / (size * max(len(genes), 1)),
            "pvalue": pvalues,
            "pvalue_adj": false_discovery_control(pvalues),
            "genes": [";".join(names[start:end]) for start, end in zip(hits.indptr[:-1], hits.indptr[1:], strict=True)],
        }
    )
    return table[overlap > 0].sort_values(["pvalue", "term"])

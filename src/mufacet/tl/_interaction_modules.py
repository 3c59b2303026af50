from collections.abc import Sequence

import numpy as np
import pandas as pd

from mufacet._biology.gene_lists import Genes, gene_lists, other_names, pooled
from mufacet._biology.interactions import adjacency_of, dense_modules, density
from mufacet._data.lookup import Data
from mufacet._io.networks import read_edges
from mufacet._io.tables import Table
from mufacet._results.writer import Writer

_MAX_GENES = 5000


def interaction_modules(
    data: Data,
    interactions: Table,
    *,
    genes: Genes = "markers",
    n_top: int | None = 25,
    min_score: float | None = None,
    min_size: int = 3,
    columns: Sequence[str] | None = None,
    aliases: Table | None = None,
    organism: int | str | None = None,
    modality: str | None = None,
    key_added: str | None = "interaction_modules",
) -> pd.DataFrame:
    """Find densely interacting modules among genes, by Molecular Complex Detection (MCODE).

    Parameters
    ----------
    data
        The cells.
    interactions
        A table of edges as STRING, BioGRID or OmniPath write it, compressed or not, or a DataFrame. Direction, repeats,
        self-interactions, those between organisms and BioGRID's genetic interactions are ignored.
    genes
        The key of stored markers, a table such as that of :func:`~mufacet.tl.informative_features`, a list of genes,
        or a mapping from names to lists. The lists are pooled; the limit is 5,000 genes.
    n_top
        How many of each group's genes to take from a table.
    min_score
        The least ``combined_score``, ``score`` or ``weight`` of an edge. By default 0.4 (400) for STRING's
        scores, and no limit for other tables.
    min_size
        The fewest genes in a module.
    columns
        The two columns that name the partners, if they have no usual names.
    aliases
        STRING's ``protein.info`` table, or one with the columns id and gene, if the edges name identifiers.
    organism
        The organism, as the table names it (9606 for people), if it has several. By default the one that spells most
        of the genes as the data does.
    modality
        The modality whose features are genes, if it is not evident.
    key_added
        Where the result is stored; ``None`` stores nothing.

    Returns
    -------
    One row for each gene in a module, with ``module`` ("0" the best), ``gene``, ``degree`` (within the module),
    ``size`` and ``score`` (the module's size times its density).

    ``uns[key_added]["table"]``, ``uns[key_added]["edges"]``, ``uns[key_added]["params"]``
        That table, the edges within modules, and the parameters.

    Examples
    --------
    >>> import mufacet as mf, pandas as pd
    >>> edges = pd.DataFrame({"node1": ["A", "B", "C", "C"], "node2": ["B", "C", "A", "D"]})
    >>> mf.tl.interaction_modules(mf.datasets.simulate(100), edges, genes=["A", "B", "C", "D"])["gene"].tolist()
    ['A', 'B', 'C']
    """
    writer = Writer(data, "tl.interaction_modules", key_added)
    # Sorted, so that ties between seeds do not depend on the order of the list.
    names = pooled(gene_lists(data, genes, modality, n_top)).sort_values()
    if len(names) > _MAX_GENES:
        raise ValueError(f"There are {len(names):,} genes, and the limit is {_MAX_GENES:,}. Lower `n_top`.")
    with writer:
        listed = read_edges(interactions, columns=columns, aliases=aliases, min_score=min_score)
        network, chosen = adjacency_of(listed, other_names(data, names, modality), organism)
        members, edges = [], []
        for number, nodes in enumerate(dense_modules(network, min_size=min_size)):
            inner, own = network[nodes][:, nodes], names[nodes].tolist()
            score = len(nodes) * density(inner)
            members += [(str(number), gene, degree, len(own), score) for gene, degree in zip(own, inner.sum(axis=1))]
            edges += [(str(number), own[i], own[j]) for i, j in np.argwhere(np.triu(inner))]
        table = pd.DataFrame(members, columns=["module", "gene", "degree", "size", "score"])
        params = {"n_top": n_top, "min_score": min_score, "min_size": min_size, "n_edges": network.sum() // 2}
        writer.result(
            {**params, "organism": chosen or None}, table=table, edges=pd.DataFrame(edges, columns=["module", "a", "b"])
        )
    return table

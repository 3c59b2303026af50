"""Gene sets, and their over-representation in lists of genes."""

import csv
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from scipy.special import betaln
from scipy.stats import false_discovery_control

from mufacet._io.tables import File, Table, column, examples, is_blank, match_names, open_text, read_table, separator

GeneSets: TypeAlias = Table | Mapping[str, Iterable[str]]


def read_gene_sets(source: GeneSets) -> dict[str, list[str]]:
    """Read a GMT file, a mapping, or a DataFrame with one row for each term and gene."""
    if isinstance(source, pd.DataFrame):
        table = read_table(source)
        terms = column(table, ["term", "geneset", "gs_name", "pathway", "source"])
        genes = column(table, ["gene", "genesymbol", "symbol", "target"])
        source = dict(iter(genes.groupby(terms.to_numpy(), sort=False)))
    if not isinstance(source, Mapping):
        return _read_gmt(source)
    return {str(term): [genes] if isinstance(genes, str) else list(genes) for term, genes in source.items()}


def _read_gmt(file: File) -> dict[str, list[str]]:
    with open_text(file) as text:
        lines = [line for line in text if not is_blank(line) and not line.startswith("#")]
    sep = separator(max(lines, key=len, default=""))
    sets: dict[str, list[str]] = {}
    # Line by line, so that a stray quote in a description cannot swallow the sets after it.
    for fields in (next(csv.reader([line], delimiter=sep)) for line in lines):
        sets.setdefault(fields[0].strip(), []).extend(gene for gene in fields[2:] if gene.strip())
    if sep == " " or not any(sets.values()):
        raise ValueError(
            f"{Path(file).name} is not a GMT file, whose lines hold a name, a description and genes, separated by "
            "tabs. Pass a table with one row for each term and gene as a DataFrame."
        )
    return sets


def membership(sets: Mapping[str, list[str]], background: pd.Index) -> csr_matrix:
    """Return sets by background genes, 1 where a set holds a gene."""
    names = list(chain.from_iterable(sets.values()))
    genes = match_names(names, background)
    found = genes >= 0
    if not found.any():
        raise ValueError(
            f"No gene of the sets {examples(names)} is among the measured genes {examples(background)}. "
            "Use sets of the same species and the same kind of identifier."
        )
    rows = np.repeat(np.arange(len(sets)), [len(members) for members in sets.values()])
    return csr_matrix((np.ones(found.sum()), (rows[found], genes[found])), shape=(len(sets), len(background))).sign()


def hypergeometric_tail(overlap: np.ndarray, set_size: np.ndarray, n_drawn: int, n_genes: int) -> np.ndarray:
    """Return the chance of at least this overlap, for many sets at once: they share few distinct sizes."""
    sizes, size_of = np.unique(set_size, return_inverse=True)
    hits = np.arange(min(n_drawn, sizes.max()) + 1)
    log_chance = _log_choose(sizes[:, None], hits) + _log_choose(n_genes - sizes[:, None], n_drawn - hits)
    chance = np.exp(log_chance - _log_choose(np.array(n_genes), np.array(n_drawn)))
    return np.cumsum(chance[:, ::-1], axis=1)[:, ::-1][size_of, overlap].clip(max=1)


def _log_choose(n: np.ndarray, k: np.ndarray) -> np.ndarray:
    return np.where(k <= n, -np.log1p(n) - betaln(np.maximum(n - k, 0) + 1, k + 1), -np.inf)


def over_representation(sets: csr_matrix, terms: pd.Index, background: pd.Index, genes: np.ndarray) -> pd.DataFrame:
    """Test every set against the genes at these positions; list those that hold any, most significant first."""
    hits = sets[:, genes]
    hits.sort_indices()
    overlap, size = np.diff(hits.indptr), np.diff(sets.indptr)
    pvalues = hypergeometric_tail(overlap, size, len(genes), len(background))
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

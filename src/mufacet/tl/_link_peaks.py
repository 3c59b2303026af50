from collections.abc import Sequence

import numpy as np
import pandas as pd

from mufacet._biology.intervals import check_build, genes_of_loci, overlaps, parse_peaks, transcription_starts
from mufacet._biology.links import MIN_BACKGROUND, PairedCells, score_links
from mufacet._biology.selection import locate, source_of
from mufacet._data.counts import Layer
from mufacet._data.lookup import Data
from mufacet._data.reading import read_dataset
from mufacet._data.sources import Source
from mufacet._io.annotation import read_genes
from mufacet._io.tables import Table, column, examples, numbers, refuse
from mufacet._results.writer import Writer


def link_peaks(
    data: Data,
    annotation: Table,
    *,
    genes: Sequence[str] | None = None,
    window: int = 500_000,
    n_background: int = 200,
    min_cells: int = 10,
    gc_key: str | None = None,
    rna: str | None = None,
    atac: str | None = None,
    layer: Layer = None,
    random_state: int = 0,
    key_added: str | None = "peak_links",
) -> pd.DataFrame:
    """Correlate each gene with the peaks near its start, against similar peaks on other chromosomes.

    Background peaks are matched on accessibility, width and, if given, GC content. A peak and a gene that mark the
    same cell type correlate without one regulating the other; to exclude that, run this within one type.

    Parameters
    ----------
    data
        Raw RNA and ATAC counts; cells that lack either are left out.
    annotation
        Gene positions, as for :func:`~mufacet.tl.gene_activity`. Genes are matched by identifier, also in a
        column of ``var`` such as ``gene_ids``, or else by name.
    genes
        The genes to test. By default all.
    window
        The greatest distance, in bases, between a gene's transcription start and a peak.
    n_background
        The number of background peaks for each peak.
    min_cells
        Genes and peaks found in fewer cells are not tested.
    gc_key
        The column of the peaks' ``var`` that holds their GC content.
    rna, atac
        The names of the modalities, if they are not evident.
    layer
        The layer that holds the counts, or one for each modality. By default they are found.
    random_state
        Seed of the pool of peaks from which backgrounds are taken.
    key_added
        Where the result is stored; ``None`` stores nothing.

    Returns
    -------
    One row for each pair tested, best first, with the columns ``gene``, ``peak``, ``distance`` (of the peak's centre
    from the start; negative upstream), ``correlation``, ``score`` (in standard deviations of the background),
    ``pvalue`` (one-sided) and ``pvalue_adj`` (Benjamini-Hochberg, over all pairs).

    ``uns[key_added]["table"]``, ``uns[key_added]["params"]``
        That table, and the parameters.

    Examples
    --------
    >>> import mufacet as mf, pandas as pd
    >>> mdata = mf.datasets.simulate(200)
    >>> genes = pd.DataFrame({"chrom": "chr1", "start": 50_000, "end": 60_000, "gene": mdata["rna"].var_names[:5]})
    >>> list(mf.tl.link_peaks(mdata, genes).columns)
    ['gene', 'peak', 'distance', 'correlation', 'score', 'pvalue', 'pvalue_adj']
    """
    writer = Writer(data, "tl.link_peaks", key_added)
    if window < 0 or n_background < MIN_BACKGROUND:
        raise ValueError(f"`window` cannot be negative, and `n_background` must be at least {MIN_BACKGROUND}.")
    expression, accessibility = source_of(data, "rna", rna), source_of(data, "atac", atac)
    peaks = parse_peaks(accessibility.var.index)
    traits = [peaks["end"] - peaks["start"]]
    if gc_key is not None:
        gc = column(accessibility.var, [gc_key])
        refuse(gc, np.isnan(numbers(gc)), "Every peak needs its GC content.")
        traits.append(numbers(gc))

    with writer:
        loci = read_genes(annotation)
        check_build(loci, peaks)
        pairs = _nearby_pairs(loci, peaks, expression, genes, window)
        dataset = read_dataset(
            data, modalities={expression.name: "rna", accessibility.name: "atac"}, layer=layer, copy=False
        )
        cells = PairedCells(dataset, expression.name, accessibility.name)
        common_genes, common_peaks = (x.detected >= max(min_cells, 1) for x in (cells.genes, cells.peaks))
        pairs = pairs[common_genes[pairs["gene"]] & common_peaks[pairs["peak"]]].reset_index(drop=True)
        if pairs.empty:
            raise ValueError(f"No gene and peak in reach of it are both found in {min_cells} cells. Lower `min_cells`.")
        scores = score_links(
            cells,
            pairs["gene"].to_numpy(),
            pairs["peak"].to_numpy(),
            pd.factorize(peaks["chromosome"])[0],
            np.column_stack(traits),
            usable=np.flatnonzero(common_peaks),
            n_background=n_background,
            seed=random_state,
        )
        pairs["gene"], pairs["peak"] = expression.var.index[pairs["gene"]], accessibility.var.index[pairs["peak"]]
        table = pairs.join(scores).sort_values("pvalue", kind="stable", ignore_index=True)
        params = {"window": window, "n_background": n_background, "min_cells": min_cells, "gc_key": gc_key}
        params |= {"rna": expression.name, "atac": accessibility.name, "layer": layer, "random_state": random_state}  # type: ignore[dict-item]
        writer.result(params, table=table)
    return table


def _nearby_pairs(
    loci: pd.DataFrame, peaks: pd.DataFrame, expression: Source, genes: Sequence[str] | None, window: int
) -> pd.DataFrame:
    """List gene, peak and distance, grouped by gene in genome order; the nearest of a gene's starts counts."""
    measured, position = expression.var.index, genes_of_loci(loci, expression.var)
    wanted = np.arange(len(measured)) if genes is None else locate([expression], genes)[expression.name]
    found = np.isin(position, wanted)
    if not found.any():
        raise ValueError(
            f"None of the genes {examples(measured[wanted])} is in the annotation, which has {examples(loci['gene'])}. "
            "Use an annotation of the same species."
        )
    loci = loci.assign(gene=position)[found].sort_values(["chromosome", "start"])
    start = transcription_starts(loci)
    locus, peak = overlaps(loci.assign(start=start - window, end=start + window + 1), peaks)
    offset = ((peaks["start"] + peaks["end"]) // 2).to_numpy()[peak] - start[locus]
    gene = loci["gene"].to_numpy()[locus]
    pairs = pd.DataFrame({"gene": gene, "peak": peak, "distance": np.where(loci["reverse"], -1, 1)[locus] * offset})
    return pairs.iloc[np.lexsort((np.abs(offset), pd.factorize(gene)[0]))].drop_duplicates(["gene", "peak"])

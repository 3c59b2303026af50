from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_matrix, issparse, vstack

from mufacet._biology.gene_lists import other_names
from mufacet._biology.intervals import check_build, genes_of_loci, overlaps, parse_peaks
from mufacet._biology.layers import layer_reader, read_blocks, rows_in
from mufacet._biology.selection import source_of
from mufacet._data.counts import find_counts
from mufacet._data.lookup import Data, as_list, in_memory
from mufacet._io.annotation import read_genes
from mufacet._io.matrices import BYTES_PER_VALUE, RowReader
from mufacet._io.tables import Table, examples
from mufacet._results.storable import storable
from mufacet._results.writer import Writer
from mufacet._runtime.limits import require_memory
from mufacet._runtime.log import logger


def gene_activity(
    data: Data,
    annotation: Table,
    *,
    modality: str | None = None,
    layer: str | None = None,
    genes: Sequence[str] | None = None,
    upstream: int = 2000,
    downstream: int = 0,
) -> AnnData:
    """Sum the peaks over each gene's body and promoter.

    Parameters
    ----------
    data
        Cells with peaks named as ``chr1:1-2``, ``chr1-1-2`` or ``chr1_1_2``.
    annotation
        A GTF, GFF3 or BED file, one of UCSC's gene tables, or a table with the columns chromosome, start, end, gene
        and strand (0-based, as BED). Chromosomes may lack ``chr``. A gene with no strand is on the forward one.
    modality
        The name of the ATAC modality, if it is not evident.
    layer
        The layer to sum, such as ``"imputed"``. By default the observed counts.
    genes
        The genes to report. By default all.
    upstream, downstream
        The bases added before a gene's start and after its end.

    Returns
    -------
    The cells that have ATAC by the genes that have a peak, sparse for counts and dense for estimates, with the
    cells' ``obs``, embeddings and colours, and ``var["n_peaks"]``. Nothing is written to ``data``.

    Examples
    --------
    >>> import mufacet as mf, pandas as pd
    >>> mdata = mf.datasets.simulate(100)
    >>> genes = pd.DataFrame({"chrom": "1", "start": [0], "end": [10**9], "gene": ["A"], "strand": "+"})
    >>> mf.tl.gene_activity(mdata, genes).shape
    (100, 1)
    """
    if upstream < 0 or downstream < 0:
        raise ValueError("`upstream` and `downstream` are numbers of bases, and cannot be negative.")
    source = source_of(data, "atac", modality)
    reader = find_counts(source, None, "counts").reader if layer is None else layer_reader(source, layer)
    peaks = parse_peaks(source.var.index)
    with Writer(data, "tl.gene_activity", None):
        loci = read_genes(annotation)
        check_build(loci, peaks)
        if genes is not None:
            asked = pd.Index(as_list(genes)).unique()
            loci["asked"] = genes_of_loci(loci, other_names(data, asked, None))
            if (loci["asked"] < 0).all():
                raise ValueError(f"None of the genes {examples(asked)} is in the annotation {examples(loci['gene'])}.")
            loci = loci[loci["asked"] >= 0]
        before, after = (np.where(loci["reverse"], *x) for x in ((downstream, upstream), (upstream, downstream)))
        locus, peak = overlaps(loci.assign(start=loci["start"] - before, end=loci["end"] + after), peaks)
        gene, names = pd.factorize(loci["gene"].to_numpy()[locus])
        if genes is not None and len(absent := asked.delete(np.unique(loci["asked"].to_numpy()[locus]))):
            logger.warning("Leaving out %d genes with no annotation or no peak: %s.", len(absent), examples(absent))
        # A peak counts once for a gene, however many of its transcripts it touches.
        weights = csr_matrix((np.ones(len(gene), np.float32), (peak, gene)), shape=(len(peaks), len(names))).sign()

        rows = rows_in(data, source)
        cells = np.flatnonzero(rows >= 0)
        stored = reader.fetch()
        dense = layer is not None and isinstance(getattr(stored, "_meta", stored), np.ndarray)
        activity = AnnData(
            _summed(reader, rows[cells], weights, dense=dense),
            obs=in_memory(data.obs).iloc[cells].copy(),
            var=pd.DataFrame({"n_peaks": np.bincount(weights.indices)}, index=names),
        )
    for key, points in data.obsm.items():
        if key.startswith("X_") and isinstance(points, np.ndarray):
            activity.obsm[key] = points[cells]
    activity.uns.update({key: list(colors) for key, colors in data.uns.items() if key.endswith("_colors")})
    params = {"modality": source.name, "layer": layer, "upstream": upstream, "downstream": downstream}
    activity.uns["gene_activity"] = storable({"params": params})
    return activity


def _summed(reader: RowReader, rows: np.ndarray, weights: csr_matrix, *, dense: bool) -> csr_matrix | np.ndarray:
    shape = len(rows), weights.shape[1]
    n_values = min(shape[0] * shape[1], reader.n_nonzero * weights.nnz / weights.shape[0])
    n_bytes = 4 * shape[0] * shape[1] if dense else 2 * BYTES_PER_VALUE * n_values
    require_memory(n_bytes, "The gene activity matrix", "Ask for fewer genes with `genes=`.")
    if dense:
        activity = np.empty(shape, dtype=np.float32)
        for cells, block in read_blocks(reader, rows):
            sums = block @ weights
            activity[cells] = sums.toarray() if issparse(sums) else sums
        return activity
    stacked = vstack([csr_matrix(block @ weights) for _, block in read_blocks(reader, rows)], format="csr")
    return stacked[np.argsort(np.argsort(rows))]

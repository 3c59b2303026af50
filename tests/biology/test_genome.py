import dask.array as da
import numpy as np
import pandas as pd
import pytest

import mufacet as mf
from mufacet._biology.intervals import overlaps

PEAKS = [("1", 500, 600), ("1", 3000, 3100), ("1", 5100, 5200), ("1", 12500, 12600), ("2", 3000, 3100), ("M", 5, 9)]
COUNTS = [[1, 2, 4, 8, 16, 32], [0, 1, 0, 0, 1, 0]]
ACTIVITY = {"A": [2 + 4, 1], "B": [8, 0], "C": [32, 0]}
BED = "chr1\t4000\t6000\tA\t0\t+\nchr1\t5000\t6000\tA\t0\t+\nchr1\t9000\t11000\tB\t0\t-\nchrM\t0\t50\tC\t0\t+\n"
RECORDS = [("1", 4001, 6000, "+", "A"), ("1", 9001, 11000, "-", "B"), ("MT", 1, 50, "+", "C")]


def gtf(feature, attributes):
    rows = (f"{c}\tx\t{feature}\t{a}\t{b}\t.\t{s}\t.\t{attributes.format(name)}\n" for c, a, b, s, name in RECORDS)
    return "#!genome-build toy\n" + "".join(rows)


def activity_of(mdata, annotation, **options):
    return mf.tl.gene_activity(mdata, annotation, **options).to_df().rename(columns=str.upper).to_dict("list")


@pytest.fixture
def peaks(make_mudata):
    return make_mudata(atac=(COUNTS, ["chr{}:{}-{}".format(*peak) for peak in PEAKS]))


@pytest.mark.parametrize(
    "text",
    [
        BED,
        BED.replace("\t0\t+", "\t+").replace("\t0\t-", "\t-"),
        "track name=genes\n" + BED,
        "chrom\tstart\tend\tgene\tscore\tstrand\n" + BED,
        gtf("gene", 'gene_id "ID{0}"; gene_name "{0}";'),
        gtf("exon", 'gene_id "{0}"; transcript_id "T{0}";'),
        gtf("gene", "ID=gene:1;Name={0};gene_id=ID{0}"),
    ],
    ids=["bed", "no-score", "track", "header", "ensembl", "ucsc", "gff3"],
)
def test_annotations_as_users_save_them(peaks, saved, text):
    assert activity_of(peaks, saved(text)) == ACTIVITY


@pytest.mark.parametrize("style", ["chr{}-{}-{}", "chr{}_{}_{}", "{}:{}-{}"])
def test_peak_names(make_mudata, tmp_path, style):
    (tmp_path / "genes.bed").write_text(BED)
    mdata = make_mudata(atac=(COUNTS, [style.format(*peak) for peak in PEAKS]))
    assert activity_of(mdata, tmp_path / "genes.bed") == ACTIVITY


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_activity_of_estimates_is_never_tested(peaks, tmp_path, wrap):
    (tmp_path / "genes.bed").write_text(BED)
    peaks["atac"].layers["imputed"] = wrap(np.array(COUNTS, dtype=np.float32) / 64)
    peaks.obs["group"] = ["a", "b"]
    activity = mf.tl.gene_activity(peaks, tmp_path / "genes.bed", layer="imputed")
    assert (activity.to_df() * 64).to_dict("list") == ACTIVITY
    with pytest.raises(ValueError, match="Imputed values"):
        mf.tl.markers(activity, "group")


def test_no_overlap_shows_both_spellings(peaks):
    genes = pd.DataFrame({"chrom": ["NC_000001.11"], "start": 0, "end": 10**6, "gene": "A"})
    with pytest.raises(ValueError, match=r"chr1:500-600.*NC_000001\.11"):
        mf.tl.gene_activity(peaks, genes)


@pytest.mark.parametrize("moved", [0, 123_456])
def test_another_genome_build_is_noticed(make_mudata, caplog, moved):
    rng = np.random.default_rng(0)
    starts = rng.integers(10**6, 10**8, 1000)
    centers = np.unique([*starts[:500], *rng.integers(10**6, 10**8, 4000)])
    mdata = make_mudata(atac=(np.ones((2, len(centers))), [f"chr1:{at - 250}-{at + 250}" for at in centers]))
    genes = pd.DataFrame({"chrom": "1", "start": starts + moved, "end": starts + moved + 9000, "gene": starts})
    mf.tl.gene_activity(mdata, genes)
    assert ("another genome build" in caplog.text) == bool(moved)


@pytest.mark.parametrize("seed", range(3))
def test_overlaps_equal_all_pairs(seed):
    rng = np.random.default_rng(seed)
    one, other = (
        pd.DataFrame({"chromosome": rng.choice(["1", "2"], 60), "start": rng.integers(-20, 200, 60)}).assign(
            end=lambda table: table["start"] + rng.geometric(0.08, 60)
        )
        for _ in range(2)
    )
    expected = {
        (a.Index, b.Index)
        for a in one.itertuples()
        for b in other.itertuples()
        if a.chromosome == b.chromosome and a.start < b.end and b.start < a.end
    }
    assert set(zip(*overlaps(one, other))) == expected


@pytest.fixture
def regulated(make_mudata):
    """Forty genes with ten peaks each, many of them rare; the first five genes share a driver with their first peak."""
    rng = np.random.default_rng(0)
    depth = rng.lognormal(0, 0.5, (1500, 1))
    genes, peaks = depth * rng.lognormal(-1, 1.5, 40), depth * rng.lognormal(-3, 1, 400)
    driver = depth * rng.gamma(1, 1, (1500, 5))
    genes[:, :5], peaks[:, :50:10] = 2 * driver, 0.3 * driver
    starts = np.arange(40) // 4 * 10**7 + 10**6
    names = [f"chr{i % 4 + 1}:{at}-{at + 500}" for i in range(40) for at in starts[i] + 5000 * np.arange(1, 11)]
    annotation = pd.DataFrame({"chrom": np.arange(40) % 4 + 1, "start": starts, "end": starts + 1})
    annotation = annotation.assign(gene=[f"g{i}" for i in range(40)], strand=["+", "-"] * 20)
    return make_mudata(rna=(rng.poisson(genes), list(annotation["gene"])), atac=(rng.poisson(peaks), names)), annotation


def test_planted_links_are_found_and_the_rest_is_calibrated(regulated):
    mdata, annotation = regulated
    table = mf.tl.link_peaks(mdata, annotation)
    links = table.head(5).sort_values("gene")
    assert links["pvalue_adj"].max() < 1e-3 < table["pvalue_adj"][5]
    assert list(links["peak"]) == list(mdata["atac"].var_names[:50:10])
    assert list(links["distance"]) == [5250, -5250, 5250, -5250, 5250]
    assert 0.01 < (table["pvalue"].iloc[5:] < 0.05).mean() < 0.08


def test_correlations_equal_numpys_in_any_chunks(regulated, monkeypatch):
    monkeypatch.setattr("mufacet._biology.links._CHUNK_CELLS", 400)
    mdata, annotation = regulated
    mdata = mdata[:900].copy()
    table = mf.tl.link_peaks(mdata, annotation, window=20_000)
    rna, atac = (mdata[name].to_df().astype(np.float64) for name in ("rna", "atac"))
    both = (rna.sum(axis=1) > 0) & (atac.sum(axis=1) > 0)
    rna, atac = (x[both].div(x[both].sum(axis=1), axis=0) * x.sum(axis=1).median() for x in (rna, atac))
    expected = [np.corrcoef(np.log1p(rna[row.gene]), atac[row.peak])[0, 1] for row in table.itertuples()]
    np.testing.assert_allclose(table["correlation"], expected, atol=1e-5)
    assert table["distance"].abs().max() == 20_250


def test_asked_genes_that_are_left_out_are_named(peaks, tmp_path, caplog):
    (tmp_path / "genes.bed").write_text(BED)
    assert list(activity_of(peaks, tmp_path / "genes.bed", genes=["a", "TYPO"])) == ["A"]
    assert "1 genes with no annotation or no peak: ['TYPO']" in caplog.text

"""Files in the layouts that their makers publish."""

import zipfile

import numpy as np
import pandas as pd
import pytest

import mufacet as mf
from mufacet._io.annotation import read_genes

PATIENTS = [f"TCGA-ZZ-{i:04}" for i in range(12)]
MONTHS, DEAD, LEVELS = np.arange(12) + 1.5, np.arange(12) % 4 > 0, np.arange(12.0)[::-1]
TRIANGLE = [("A", "B"), ("B", "C"), ("A", "C")]


@pytest.fixture
def written(tmp_path):
    def write(*rows):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.txt"
        path.write_text("".join((row if isinstance(row, str) else "\t".join(map(str, row))) + "\n" for row in rows))
        return path

    return write


@pytest.fixture(scope="module")
def data():
    return mf.datasets.simulate(60, n_genes=20, n_peaks=0, n_proteins=0)


@pytest.fixture(scope="module")
def plain(data):
    return mf.tl.survival(data, pd.DataFrame({"time": MONTHS, "event": DEAD, "AAA": LEVELS}), genes=["AAA"])


@pytest.mark.parametrize("suffix", ["-01", "-01A-11R-A00Z-07", ".01"])
def test_a_cbioportal_study(data, plain, written, suffix):
    notes = [("#Other", "Patient ID", "OS Status", "OS Months"), ("#STRING",) * 4, ("#1", 1, 1, 1)]
    rows = [("x", p, ["0:LIVING", "1:DECEASED"][int(dead)], months) for p, dead, months in zip(PATIENTS, DEAD, MONTHS)]
    header = "OTHER_PATIENT_ID", "PATIENT_ID", "OS_STATUS", "OS_MONTHS"
    cohort = written(*notes, header, *rows, ("x", "TCGA-ZZ-9999", "0:LIVING", "[Not Applicable]"))
    expression = written(
        "Z-scores of all samples",
        ("Hugo_Symbol", "Entrez_Gene_Id", f"{PATIENTS[0]}-06", f"{PATIENTS[1]}-11", *(p + suffix for p in PATIENTS)),
        ("", 7, 0, 0, *LEVELS),
        ("AAA", 8, -99, -99, *LEVELS),
        *[("TWICE", 9, 0, 0, *LEVELS)] * 2,
    )
    pd.testing.assert_frame_equal(mf.tl.survival(data, cohort, expression=expression, genes=["AAA", "TWICE"]), plain)


@pytest.mark.parametrize("apart", [False, True])
def test_xena_lists_a_patients_normal_tissue_too(data, plain, written, apart):
    rows = [
        (patient + kind, int(dead), patient, months, level if kind == "-01" else -level)
        for patient, dead, months, level in zip(PATIENTS, DEAD, MONTHS, LEVELS)
        for kind in ("-11", "-06", "-01")
    ] + [("TCGA-ZZ-9999-11", 1, "TCGA-ZZ-9999", 5, 5)]
    cohort = written(("sample", "OS", "_PATIENT", "OS.time", "other" if apart else "AAA"), *rows)
    expression = written(("sample", *(row[0] for row in rows)), ("AAA", *(row[4] for row in rows))) if apart else None
    pd.testing.assert_frame_equal(mf.tl.survival(data, cohort, expression=expression, genes=["AAA"]), plain)


def test_samples_of_other_studies_need_their_type(data, plain, written):
    header = "Study ID", "Patient ID", "Sample ID", "Overall Survival (Months)", "Overall Survival Status", "AAA"
    rows = [
        ("study", f"P{i}", f"P{i}-{kind[0]}", MONTHS[i], int(DEAD[i]), LEVELS[i] * (kind == "Primary"), kind)
        for i in range(12)
        for kind in ("Normal", "Metastasis", "Primary")
    ]
    pd.testing.assert_frame_equal(mf.tl.survival(data, written((*header, "Sample Type"), *rows), genes=["AAA"]), plain)
    with pytest.raises(ValueError, match=r"several samples.*P0"):
        mf.tl.survival(data, written((*header, "Note"), *rows), genes=["AAA"])


def test_names_that_look_like_missing_values(data, plain, written):
    patients, genes = ["NA", "null", "None", *PATIENTS[3:]], ["nan", "NA", "null"]
    cohort = written(("id", "time", "event"), *zip(patients, MONTHS, DEAD))
    expression = written(("gene", *patients), *((gene, *LEVELS) for gene in genes))
    table = mf.tl.survival(data, cohort, expression=expression, genes=genes)
    assert sorted(table["gene"]) == sorted(genes) and (table["pvalue"] == plain["pvalue"][0]).all()
    edges = written(("node1", "node2"), *zip(genes, np.roll(genes, 1)))
    assert set(mf.tl.interaction_modules(data, edges, genes=genes)["gene"]) == set(genes)
    sets = written(("term", "gene"), *(("NA", gene) for gene in genes))
    assert mf.tl.enrichment(data, sets, genes=genes, background=genes).loc[0, ["term", "overlap"]].tolist() == ["NA", 3]
    loci = written(("chrom", "start", "end", "gene"), *((1, 5, 9, gene) for gene in genes))
    assert read_genes(loci)["gene"].tolist() == genes
    unnamed = written(("chrom", "start", "end", "gene", "gene_id"), (1, 5, 9, "NA", "id1"), (2, 5, 9, "NA", "id2"))
    assert read_genes(unnamed)["gene"].tolist() == ["id1", "id2"]


def test_enrichr_gives_weights(data, written):
    genes = list(data["rna"].var_names[:5])
    sets = written(("Set, one (GO:1)", "", *(f"{gene.upper()},{0.5**i}" for i, gene in enumerate(genes)), ""))
    assert mf.tl.enrichment(data, sets, genes=genes)[["term", "overlap"]].to_numpy().tolist() == [
        ["Set, one (GO:1)", 5]
    ]


@pytest.mark.parametrize("organism", ["Organism ID", "Organism"])
def test_biogrid_holds_several_organisms(data, written, organism):
    header = "#BioGRID Interaction ID", *(f"{c} Interactor {s}" for c in ("Official Symbol", organism) for s in "AB")
    human = [(1, a + "X", b + "X", 9606, 9606) for a, b in TRIANGLE]
    viral = [(2, "TAT", a + "X", 11676, 9606) for a in "ABC"] + [(3, "TAT", "gag", 11676, 11676)] * 9
    mouse = [(4, a + "x", b + "x", 10090, 10090) for a, b in [("A", "B"), ("B", "D"), ("A", "D")]]
    path = written(header, *human, *viral, *mouse)

    def members(genes, **options):
        return " ".join(mf.tl.interaction_modules(data, path, genes=genes.split(), **options)["gene"])

    assert members("TAT AX BX CX DX") == "AX BX CX"
    assert members("Tat Ax Bx Cx Dx") == "Ax Bx Dx"
    assert members("Tat Ax Bx Cx Dx", organism=9606) == "Ax Bx Cx"


@pytest.mark.parametrize("min_score", [None, 0.7, 700])
def test_strings_api_table(data, written, min_score):
    header = "stringId_A", "stringId_B", "preferredName_A", "preferredName_B", "ncbiTaxonId", "score", "nscore"
    rows = [(1, 2, *edge, 9606, 0.9, 0) for edge in TRIANGLE] + [(1, 2, gene, "D", 9606, 0.2, 0) for gene in "ABC"]
    table = mf.tl.interaction_modules(data, written(header, *rows), genes=list("ABCD"), min_score=min_score)
    assert list(table["gene"]) == list("ABC")


def test_a_limit_that_no_edge_reaches_and_an_archive_of_many_files_are_refused(data, written, tmp_path):
    edges = written(("from", "to", "weight"), *((*edge, 0.9) for edge in TRIANGLE))
    with pytest.raises(ValueError, match=r"highest is 0\.9"):
        mf.tl.interaction_modules(data, edges, genes=list("ABC"), min_score=700)
    with zipfile.ZipFile(tmp_path / "organisms.zip", "w") as archive:
        archive.write(edges, "mouse.txt"), archive.write(edges, "human.txt")
    with pytest.raises(ValueError, match=r"mouse\.txt.*Unzip"):
        mf.tl.interaction_modules(data, tmp_path / "organisms.zip", genes=list("ABC"))


def loci_of(path):
    return read_genes(path)[["gene", "start", "end"]].to_numpy().tolist()


def record(feature, start, end, attributes, chromosome="chr1"):
    return chromosome, "x", feature, start, end, ".", "+", ".", attributes


@pytest.mark.parametrize(
    "attributes",
    [
        'gene_id "1"; description "gene trap 26"; gene "A";',
        'gene_id "1"; note "was; gene_name B"; gene_name "A";',
        'note "gene_name=B"; gene_id "1";  gene_name "A"; level 2;',
        'gene_id "A"; gene_name "";',
        '"gene_id ""1""; gene_name ""A"";"',
        "ID=gene:1;description=gene trap%3B Name%3DB;Name=A",
    ],
)
def test_quoted_text_is_no_attribute(written, attributes):
    assert loci_of(written(record("gene", 11, 20, attributes))) == [["A", 10, 20]]


@pytest.mark.parametrize("feature", ["transcript", "exon"])
def test_distant_copies_stay_apart(written, feature):
    spans = [(101, 200, "T1"), (151, 300, "T2"), (90_000_001, 90_000_100, "T1")]
    rows = [record(feature, a, b, f'gene_id "A"; transcript_id "{name}"; exon_number "{a}";') for a, b, name in spans]
    assert loci_of(written(*rows)) == [["A", 100, 300], ["A", 90_000_000, 90_000_100]]


def test_exons_span_their_transcript_and_a_transgene_needs_no_gene_record(written):
    exons = [record("exon", at, at + 9, 'gene_id "GFP"; transcript_id "T";', "GFP") for at in (1, 50_001)]
    path = written(record("gene", 1, 90, 'gene_id "A";'), record("exon", 1, 9, 'gene_id "A";'), *exons)
    assert loci_of(path) == [["A", 0, 90], ["GFP", 0, 50_010]]


def test_a_first_record_is_never_taken_for_a_title(written):
    later = [("chr1", 5, 9, name) for name in "BC"]
    assert loci_of(written("Genes", ("chr1", "1e+05", "2e+05", "A"), *later))[0] == ["A", 100_000, 200_000]
    with pytest.raises(ValueError, match="Row 1 of 'start' holds '1,000'"):
        read_genes(written(("chr1", "1,000", "2,000", "A"), *later))


GENEPRED = "NM_1", "chr1", "-", 10, 90, 20, 80, 2, "10,70,", "30,90,"
EXTENDED = *GENEPRED, 0, "A", "cmpl", "cmpl", "0,1,"
UCSC_HEADER = "#bin name chrom strand txStart txEnd cdsStart cdsEnd exonCount exonStarts exonEnds score name2 a b c"


@pytest.mark.parametrize(
    "rows",
    [
        [(585, *EXTENDED)],
        [EXTENDED],
        [("A", *GENEPRED)],
        ["#filter: chrom = 'chr1'", UCSC_HEADER.split(), (585, *EXTENDED)],
        [
            "#" + "".join(f"hg38.knownGene.{x}\t" for x in UCSC_HEADER.split()[1:6]) + "hg38.kgXref.geneSymbol",
            (*GENEPRED[:5], "A"),
        ],
    ],
    ids=["refGene", "genePredExt", "refFlat", "table-browser", "joined"],
)
def test_ucscs_tables(written, rows):
    loci = read_genes(written(*rows))
    assert loci[["gene", "chromosome", "start", "end", "reverse"]].to_numpy().tolist() == [["A", "chr1", 10, 90, True]]


@pytest.mark.parametrize(
    "rows",
    [
        [("chrom", "start", "end", "gene", "distance", "peak_type"), ("chr1", 5, 9, "A", -90000, "distal")],
        [("peak", "gene", "distance", "peak_type"), ("chr1_5_9", "A", -90000, "distal")],
        [("seqnames", "start", "end", "distanceToTSS", "SYMBOL"), ("chr1", 5, 9, -90000, "A")],
    ],
)
def test_a_table_of_peaks_is_no_annotation(written, rows):
    with pytest.raises(ValueError, match="lists peaks"):
        read_genes(written(*rows))


@pytest.mark.parametrize("style", ["cellxgene", "unique"])
def test_genes_are_known_by_any_of_their_names(written, plain, style):
    mdata = mf.datasets.simulate(80, n_genes=20, n_peaks=200, n_proteins=0)
    symbols, ids = ["AAA", *"BCDEFGHIJKLMNOPQRSTU"[:19]], [f"ENSG{i:011}" for i in range(20)]
    if style == "cellxgene":
        mdata["rna"].var = pd.DataFrame({"feature_name": symbols}, ids)
    else:
        mdata["rna"].var = pd.DataFrame({"gene_ids": ids}, [f"rna:{symbol}" for symbol in symbols])
    mdata.update()
    genes = list(mdata["rna"].var_names[:3])
    assert mf.tl.enrichment(mdata, {"set": symbols[:4]}, genes=genes)["genes"].tolist() == ["AAA;B;C"]
    edges = pd.DataFrame({"from": symbols[:3], "to": np.roll(symbols[:3], 1)})
    assert list(mf.tl.interaction_modules(mdata, edges, genes=genes)["gene"]) == genes
    cohort = pd.DataFrame({"time": MONTHS, "event": DEAD, f"{ids[0]}.7": LEVELS})
    assert mf.tl.survival(mdata, cohort, genes=genes[:1])["pvalue"].equals(plain["pvalue"])

    # The first gene has a new symbol, and another gene has taken its old one.
    renamed = record("gene", 10_001, 10_100, f'gene_id "{ids[0]}.3"; gene_name "NEW";')
    annotation = written(renamed, record("gene", 10_001, 10_100, 'gene_id "ENSG99"; gene_name "AAA";', "chr2"))
    links = mf.tl.link_peaks(mdata, annotation, min_cells=1)
    assert set(links["gene"]) == {genes[0]} and links["peak"].str.startswith("chr1:").all()
    assert list(mf.tl.gene_activity(mdata, annotation, genes=["AAA"]).var_names) == ["NEW"]

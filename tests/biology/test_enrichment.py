import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact
from statsmodels.stats.multitest import multipletests

import mufacet as mf


@pytest.mark.parametrize("seed", range(3))
def test_pvalues_equal_fishers_within_the_measured_genes(cells, seed):
    rng = np.random.default_rng(seed)
    measured = set(cells["rna"].var_names)
    genome = [*cells["rna"].var_names, *(f"unmeasured{i}" for i in range(100))]
    sets = {f"set{i}": set(rng.choice(genome, rng.integers(15, 200))) for i in range(25)}
    genes = {*sorted(sets["set0"])[:12], *rng.choice(genome, 10)}
    table = mf.tl.enrichment(cells, sets, genes=genes, min_size=1).set_index("term")

    drawn, expected = genes & measured, {}
    for term, members in sets.items():
        counts = [[len(side & members), len(side - members)] for side in (drawn, measured - drawn)]
        expected[term] = fisher_exact(counts, alternative="greater").pvalue
    adjusted = pd.Series(multipletests(list(expected.values()), method="fdr_bh")[1], list(expected))
    np.testing.assert_allclose(table["pvalue"], pd.Series(expected)[table.index], rtol=1e-9)
    np.testing.assert_allclose(table["pvalue_adj"], adjusted[table.index], rtol=1e-9)
    assert set(table.loc["set0", "genes"].split(";")) == sets["set0"] & drawn


def test_each_groups_markers_find_their_own_set(cells):
    effects = np.asarray(cells["rna"].varm["cell_type_effect"])
    sets = {
        name: cells["rna"].var_names[effects[:, i] > 0] for i, name in enumerate(cells.obs["cell_type"].cat.categories)
    }
    mf.tl.markers(cells, "cell_type")
    best = mf.tl.enrichment(cells, sets).groupby("group").head(1)
    assert list(best["group"]) == list(best["term"]) == list(sets)


def test_gmt_files_as_users_save_them(cells, saved):
    names = list(cells["rna"].var_names)
    sets = {"first set": names[:9], "second": names[5:30]}
    text = "".join("\t".join([term, "", *genes]) + "\n" for term, genes in sets.items())
    expected = mf.tl.enrichment(cells, sets, genes=names[:7])
    pd.testing.assert_frame_equal(mf.tl.enrichment(cells, saved(text), genes=names[:7]), expected)
    long = pd.Series(sets).explode().rename_axis("Term").reset_index(name="Gene")
    pd.testing.assert_frame_equal(mf.tl.enrichment(cells, long, genes=names[:7]), expected)


def test_case_is_kept_where_it_tells_genes_apart(cells):
    sets = {"exact": ["dl"], "doubtful": ["DL"], "loose": ["SST "]}
    table = mf.tl.enrichment(cells, sets, genes=["dl", "Sst"], background=["Dl", "dl", "Sst"], min_size=1)
    assert dict(zip(table["term"], table["genes"])) == {"exact": "dl", "loose": "Sst"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"set\tna\tENSG1\tENSG2\n", "ENSG1.*same kind of identifier"),
        ("set\tna\tA\tB\n".encode("utf-16"), "UTF-8"),
        (b"set,A\nset,B\n", "not a GMT"),
        (b"", "not a GMT"),
    ],
)
def test_unusable_sets_name_the_cause(cells, tmp_path, content, message):
    (tmp_path / "sets.gmt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        mf.tl.enrichment(cells, tmp_path / "sets.gmt", genes=cells["rna"].var_names[:5])


def test_falls_are_not_pooled_with_rises(cells):
    table = mf.tl.markers(cells, "state", modalities=["rna"], max_pvalue_adj=1, min_log2_fold_change=None)
    own = table[table["group"] == table["group"].iloc[0]]
    rises, falls = own.query("log2_fold_change > 0"), own.query("log2_fold_change < 0")
    sets = {"up": rises["feature"], "down": falls["feature"]}
    assert list(mf.tl.enrichment(cells, sets, genes=own)["term"]) == ["up"]
    assert list(mf.tl.enrichment(cells, sets, genes=falls)["term"]) == ["down"]


def test_modules_are_lists_of_genes_but_a_model_is_not(cells):
    names = cells["rna"].var_names[:3]
    mf.tl.interaction_modules(cells, pd.DataFrame({"from": names, "to": np.roll(names, 1)}), genes=names)
    table = mf.tl.enrichment(cells, {"complex": names}, genes="interaction_modules")
    assert table[["group", "overlap"]].to_numpy().tolist() == [["0", 3]]
    cells.uns["scmnmf"] = {"params": {}}
    with pytest.raises(ValueError, match="informative_features"):
        mf.tl.enrichment(cells, {"complex": names}, genes="scmnmf")

from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import mufacet as mf
from mufacet._biology.interactions import _node_weight

GENES = list("ABCDEFGHIJK")
EDGES = [*combinations("ABCDE", 2), *combinations("FGH", 2), ("E", "I"), ("I", "F"), ("A", "A"), ("B", "A"), ("A", "Z")]
DOUBTFUL = [("J", "K"), ("J", "I"), ("K", "I")]
MODULES = {"0": "ABCDE", "1": "FGH"}


def modules(table):
    return table.groupby("module")["gene"].agg("".join).to_dict()


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        ("#node1\tnode2\tcombined_score", "0.9", "0.2"),
        ("protein1\tprotein2\tcombined_score", "900", "200"),
        ("Official Symbol Interactor A\tOfficial Symbol Interactor B\tExperimental System Type", "physical", "genetic"),
    ],
    ids=["string-web", "string-download", "biogrid"],
)
def test_edge_tables_as_users_save_them(cells, saved, header, good, bad):
    rows = [header, *("\t".join([*edge, good]) for edge in EDGES), *("\t".join([*edge, bad]) for edge in DOUBTFUL)]
    assert modules(mf.tl.interaction_modules(cells, saved("\n".join(rows) + "\n"), genes=GENES)) == MODULES


def test_strings_identifiers_need_their_names(cells, tmp_path):
    links = tmp_path / "links.txt"
    links.write_text("protein1 protein2 combined_score\n" + "".join(f"9606.{a} 9606.{b} 900\n" for a, b in EDGES))
    with pytest.raises(ValueError, match=r"9606\.A.*aliases"):
        mf.tl.interaction_modules(cells, links, genes=GENES)
    info = pd.DataFrame({"#string_protein_id": [f"9606.{gene}" for gene in GENES], "preferred_name": GENES})
    assert modules(mf.tl.interaction_modules(cells, links, genes=GENES, aliases=info)) == MODULES


@pytest.mark.parametrize("seed", range(4))
def test_node_weights_equal_networkxs_cores(seed):
    graph = nx.gnp_random_graph(25, 0.25, seed=seed)
    expected = max(nx.core_number(graph).values()) * nx.density(nx.k_core(graph))
    assert _node_weight(nx.to_numpy_array(graph) > 0) == pytest.approx(expected)


def test_a_complex_is_found_in_a_random_network(cells):
    edges = np.array([*nx.gnp_random_graph(200, 0.02, seed=0).edges, *combinations(range(50, 58), 2)])
    table = mf.tl.interaction_modules(
        cells, pd.DataFrame(edges, columns=["x", "y"]), genes=map(str, range(200)), columns=["x", "y"]
    )
    assert set(table.query("module == '0'")["gene"].astype(int)) == set(range(50, 58))


def test_one_stray_score_does_not_change_the_scale(cells):
    edges = pd.DataFrame({"node1": ["A", "B", "Total"], "node2": ["B", "C", ""], "combined_score": [0.9, 0.8, 1.7]})
    with pytest.raises(ValueError, match=r"Row 2 .* '1\.7'"):
        mf.tl.interaction_modules(cells, edges, genes=GENES)

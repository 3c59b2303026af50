"""Run the user guide's code and redraw its figures: python docs/guide/run.py DATA.

DATA is the benchmarks' folder of .h5mu files. The pages run in order, in one namespace and an empty folder that is
given the files they name. A picture that follows a block of code is the figure that the block drew. It needs the
`differential` extra and scikit-image.
"""

import argparse
import contextlib
import io
import re
import tempfile
from pathlib import Path

import h5py
import matplotlib.pyplot as plt
import mudata as md
import numpy as np
from PIL import Image
from scipy import sparse

HERE = Path(__file__).resolve().parent
PAGES = ["counts", "types", "levels", "batches", "conditions", "reference", "programmes", "large", "treatment"]
BLOCK = re.compile(r"^```python\n(?P<code>.*?)^```\n(?:\n!\[[^\]]*\]\((?P<figure>[^)]*)\))?", re.DOTALL | re.MULTILINE)


def write_cell_ranger(cells: md.MuData, path: Path) -> None:
    """Write genes and antibodies in the layout of Cell Ranger's filtered_feature_bc_matrix.h5."""
    rna, adt = cells["rna"], cells["adt"]
    counts = sparse.hstack([rna.X, adt.X], format="csr", dtype=np.int32)
    text = {
        "barcodes": cells.obs_names,
        "features/name": [*rna.var_names, *adt.var_names],
        "features/id": [*("gene_" + rna.var_names), *("antibody_" + adt.var_names)],
        "features/feature_type": ["Gene Expression"] * rna.n_vars + ["Antibody Capture"] * adt.n_vars,
        "features/genome": [""] * counts.shape[1],
    }
    path.parent.mkdir()
    with h5py.File(path, "w") as file:
        matrix = file.create_group("matrix")
        matrix.update(data=counts.data, indices=counts.indices, indptr=counts.indptr, shape=counts.shape[::-1])
        matrix.update({name: np.array(list(values), dtype="S") for name, values in text.items()})


def lay_out_files(data: Path) -> None:
    """Put the files that the guide reads in the current folder, without their published cell types."""
    study = md.read_h5mu(data / "covid_cite_liu.h5mu")
    for run, cells in study.obs.groupby("batch", observed=True):
        write_cell_ranger(study[cells.index], Path(run) / "filtered_feature_bc_matrix.h5")
    study.obs[["donor", "condition"]].set_axis(study.obs_names + "_" + study.obs["batch"].astype(str)).to_csv(
        "donors.csv"
    )
    md.MuData({"rna": md.read_h5mu(data / "pbmc_10x10k_4000g.h5mu")["rna"]}).write("query.h5mu")
    Path("interferon.h5mu").symlink_to(data / "kang_8donors.h5mu")


def save_figure(path: Path) -> None:
    """Save the current figure in 256 colours, to keep it small."""
    buffer = io.BytesIO()
    plt.savefig(buffer, dpi=80, bbox_inches="tight")
    Image.open(buffer).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(path, optimize=True)


def run_page(name: str, namespace: dict) -> None:
    """Run each block of a page, and save the figures that it shows."""
    for block in BLOCK.finditer((HERE / f"{name}.md").read_text()):
        exec(compile(block["code"], f"{name}.md", "exec"), namespace)
        if block["figure"]:
            save_figure(HERE / block["figure"])
        plt.close("all")


def main() -> None:
    """Run every page."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of .h5mu files")
    data = parser.parse_args().data.resolve()
    plt.switch_backend("Agg")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        lay_out_files(data)
        namespace: dict = {}
        for name in PAGES:
            print(f"== {name}", flush=True)
            run_page(name, namespace)


if __name__ == "__main__":
    main()

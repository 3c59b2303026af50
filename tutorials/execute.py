"""Execute the tutorials, failing at the first cell that raises.

python tutorials/execute.py DATA_FOLDER                     checks that they run
python tutorials/execute.py DATA_FOLDER --output tutorials  also refreshes their stored outputs
"""

import argparse
import base64
import io
import os
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

NOTEBOOKS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.ipynb"))}


def execute(path: Path) -> nbformat.NotebookNode:
    """Run a notebook in an empty folder, and drop its warnings, which hold this machine's paths."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=900, record_timing=False).execute(cwd=folder)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for data in (output.data for output in cell.outputs if "image/png" in output.get("data", {})):
                data["image/png"] = smaller(data["image/png"])
    return notebook


def smaller(png: str) -> str:
    """Reduce a base64 picture to 256 colours, to keep the notebooks small."""
    buffer = io.BytesIO()
    Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(
        buffer, "png", optimize=True
    )
    return base64.b64encode(buffer.getvalue()).decode()


def main() -> None:
    """Run the notebooks that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the cache of mufacet.datasets; missing files are downloaded to it")
    parser.add_argument("--only", nargs="+", choices=NOTEBOOKS, default=list(NOTEBOOKS), help="the notebooks to run")
    parser.add_argument("--output", type=Path, help="a folder for the executed notebooks")
    arguments = parser.parse_args()

    os.environ["MUFACET_CACHE"] = str(arguments.data.resolve())
    # With a backend from outside, the kernel would not capture the figures.
    os.environ.pop("MPLBACKEND", None)
    for name in arguments.only:
        start = time.perf_counter()
        notebook = execute(NOTEBOOKS[name])
        if arguments.output is not None:
            arguments.output.mkdir(parents=True, exist_ok=True)
            nbformat.write(notebook, arguments.output / f"{name}.ipynb")
        print(f"{name}: ran in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()

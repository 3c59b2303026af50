import pytest
import torch

from mufacet._linalg.sparse import TensorMatrix, place

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["scipy", "tensors", pytest.param("cuda", marks=needs_cuda)])
def placed(request):
    """Each way to hold a sparse matrix; "tensors" runs a GPU's code on the host."""
    return {
        "scipy": place,
        "tensors": lambda matrix: TensorMatrix(*place(matrix).tensors, matrix.shape[1]),
        "cuda": lambda matrix: place(matrix, torch.device("cuda")),
    }[request.param]

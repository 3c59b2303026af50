import torch

from mufacet._runtime.devices import matmul_precision


def test_precision_that_was_set_by_backend_comes_back():
    backend = torch.backends.cuda.matmul
    before, backend.fp32_precision = backend.fp32_precision, "tf32"
    try:
        with matmul_precision("highest"):
            assert (torch.get_float32_matmul_precision(), backend.allow_tf32) == ("highest", False)
        assert backend.fp32_precision == "tf32"
    finally:
        backend.fp32_precision = before

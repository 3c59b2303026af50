"""From scores to an estimate of every feature of a modality that holds normalised values instead of counts."""

from torch import Tensor

from mufacet._core.cells import Counts
from mufacet._core.fitted import Fitted
from mufacet._scmnmf.target import Target


class LinearReadout(Fitted):
    """A ridge regression on the data's own scale, with the interface of the readout for counts."""

    coefficients: Tensor

    def __init__(self) -> None:
        super().__init__("coefficients")

    def fit(self, counts: Counts, terms: Tensor, precision: Tensor, seed: int) -> None:
        """Learn each feature from the cells that measured it."""
        self.coefficients = Target([counts], terms.device).regress(terms.T, precision)

    def forward(self, counts: Counts, terms: Tensor, library_size: float | None) -> Tensor:
        """Give cells by features. Such values have no depth, so ``library_size`` does not apply."""
        return (terms @ self.coefficients).clamp_(min=0)

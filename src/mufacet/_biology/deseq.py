"""One design's test of every feature: PyDESeq2's negative binomial model, and a score test that holds on real donors.

DESeq2's own Wald test takes the fitted dispersion as known and the tails as thin. With donors shuffled between
conditions it finds genes in most runs (benchmarks/differential.py).

References
----------
Lund, Nettleton, McCarthy and Smyth (2012). Detecting differential expression in RNA-sequence data using
quasi-likelihood with shrunken dispersion estimates. Statistical Applications in Genetics and Molecular Biology 11(5).
MacKinnon and White (1985). Some heteroskedasticity-consistent covariance matrix estimators with improved finite
sample properties. Journal of Econometrics 29, 305-325.
"""

import warnings

import numpy as np
import pandas as pd
from pydeseq2.dds import DeseqDataSet
from scipy.special import ndtri_exp, xlogy
from scipy.stats import t as student

from mufacet._biology.deseq_inference import BatchedInference, WeightedFit, feature_blocks

# Fewer overdispersed features than this say too little about one another's dispersion.
_MIN_SHARING = 20
# The trend has two coefficients, and PyDESeq2 fits it in a slow loop over the features.
_TREND_FEATURES = 5000


def condition_scores(counts: np.ndarray, sizes: np.ndarray, design: np.ndarray) -> tuple[np.ndarray, ...]:
    """Test the last term of a design (samples by terms) in counts (samples by features, none all zero).

    Gives each feature's log2 fold change, the standard error of its natural logarithm, and a standard normal score.
    """
    sizes = sizes / np.exp(np.log(sizes).mean())
    model = _fitted(counts, sizes, design)
    dispersion = model.var["dispersions"].to_numpy()
    # The degrees of freedom at which a variance is as uncertain as the prior on the log dispersions.
    prior_freedom = 1 + 2 / model.uns["prior_disp_var"] if "prior_disp_var" in model.uns else 0
    null = model.inference.irls(counts, sizes, design[:, :-1], dispersion, model.min_mu)[1]
    effect, error = np.hstack(
        [
            _score(counts[:, block], null[:, block], dispersion[block], design, prior_freedom, model.min_mu)
            for block in feature_blocks(counts)
        ]
    )
    tail = student.logsf(np.abs(effect / error), len(design) - design.shape[1] + prior_freedom)
    return model.varm["LFC"].to_numpy()[:, -1] / np.log(2), error, -np.sign(effect) * ndtri_exp(tail.clip(min=-700))


def _fitted(counts: np.ndarray, sizes: np.ndarray, design: np.ndarray) -> DeseqDataSet:
    names = pd.RangeIndex(len(counts)).astype(str)
    # PyDESeq2 warns of few replicates and of a flat trend. The test allows for both.
    with warnings.catch_warnings(action="ignore"):
        model = DeseqDataSet(
            counts=pd.DataFrame(counts, index=names),
            metadata=pd.DataFrame({"size_factors": sizes}, index=names),
            design=pd.DataFrame(design, index=names),
            inference=BatchedInference(n_cpus=1),
            quiet=True,
        )
        model.layers["normed_counts"] = counts / sizes[:, None]
        model.var["_normed_means"] = model.layers["normed_counts"].mean(axis=0)
        model.fit_genewise_dispersions()
        if (model.var["genewise_dispersions"] >= 100 * model.min_disp).sum() < _MIN_SHARING:
            model.var["dispersions"] = model.var["genewise_dispersions"]
        else:
            features = model.non_zero_genes
            model.non_zero_genes = features[:: -(-len(features) // _TREND_FEATURES)]
            model.fit_dispersion_trend()
            model.non_zero_genes = features
        model.fit_LFC()
    return model


def _score(
    counts: np.ndarray, null: np.ndarray, dispersion: np.ndarray, design: np.ndarray, prior_freedom: float, floor: float
) -> np.ndarray:
    """Regress the deviance residuals of the fit without the condition on the design; give the effect and its error.

    Deviance residuals are nearly normal, so that a few donors with huge counts weigh little.
    """
    size, mean = 1 / dispersion, np.maximum(null, floor)
    deviance = 2 * (xlogy(counts, counts / null) - (counts + size) * np.log1p((counts - null) / (null + size)))
    weights = mean / (1 + mean * dispersion)
    values = np.sign(counts - null) * np.sqrt(deviance.clip(min=0) / weights)
    fit = WeightedFit(design, weights)
    coefficients, squared_influence = fit.coefficients(values), fit.influence() ** 2
    squares = (values - design @ coefficients) ** 2

    scale = ((weights * squares).sum(axis=0) + prior_freedom) / (len(design) - design.shape[1] + prior_freedom)
    moderated = scale * (squared_influence / weights).sum(axis=0)
    # The sandwich is larger where the condition with fewer donors varies more, as patients do.
    sandwich = (squared_influence * squares / (1 - fit.leverage()).clip(min=1e-6)).sum(axis=0)
    # With no prior, a few donors may agree by chance more closely than counting allows.
    counting = (prior_freedom == 0) * (squared_influence / mean).sum(axis=0)
    return np.array([coefficients[-1], np.sqrt(np.max([moderated, sandwich, counting], axis=0))])

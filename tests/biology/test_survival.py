import warnings

import mudata as md
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.duration.hazard_regression import PHReg

import mufacet as mf

GENES = ["HARM", "IDLE"]


@pytest.fixture
def cohort():
    """Whole months, so that times tie."""
    rng = np.random.default_rng(0)
    harm, idle = rng.normal(size=(2, 200)).round(2)
    death, loss = rng.exponential(30 / np.where(harm > np.median(harm), 2, 1)), rng.uniform(0, 80, 200)
    table = {"time": np.ceil(np.minimum(death, loss)), "event": (death < loss).astype(int), "HARM": harm, "IDLE": idle}
    return pd.DataFrame({"patient": [f"{i:03}" for i in range(200)], **table})


@pytest.mark.parametrize("quantile", [0.5, 0.25])
def test_tests_and_curves_equal_scipys(cells, cohort, quantile):
    cohort.loc[:9, "IDLE"] = np.nan
    table = mf.tl.survival(cells, cohort, genes=GENES, quantile=quantile)
    assert list(table["gene"]) == GENES
    for row in table.itertuples():
        values = cohort[row.gene]
        sides = cohort[values <= values.quantile(quantile)], cohort[values > values.quantile(1 - quantile)]
        low, high = (stats.CensoredData.right_censored(side["time"], side["event"] == 0) for side in sides)
        assert row.pvalue == pytest.approx(stats.logrank(low, high).pvalue, rel=1e-9)
        both = pd.concat(sides)
        cox = PHReg(both["time"], (both[[row.gene]] > sides[0][row.gene].max()) * 1.0, both["event"]).fit()
        assert row.hazard_ratio == pytest.approx(np.exp(cox.params[0]), rel=0.05)

        curve = cells.uns["survival"]["curves"].query("gene == @row.gene and level == 'high'")
        expected = stats.ecdf(high).sf
        np.testing.assert_allclose(curve["survival"], expected.probabilities, atol=1e-12)
        assert row.median_high == expected.quantiles[expected.probabilities <= 0.5 + 1e-12][0]
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            band = expected.confidence_interval(method="log-log")
        defined = np.isfinite(band.low.probabilities)
        np.testing.assert_allclose(curve["lower"][defined], band.low.probabilities[defined], rtol=1e-9)
        np.testing.assert_allclose(curve["upper"][defined], band.high.probabilities[defined], rtol=1e-9)


def test_cohorts_as_users_save_them(cells, cohort, saved):
    expected = mf.tl.survival(cells, cohort, genes=GENES)
    portal = cohort.rename(columns={"time": "OS_MONTHS", "event": "OS_STATUS"}).astype(object)
    portal["OS_STATUS"] = portal["OS_STATUS"].map({1: "1:DECEASED", 0: "0:LIVING"})
    portal.loc[200] = ["200", "[Not Available]", "", 1, 1]
    text = portal.to_csv(sep="\t", index=False, lineterminator="\n")
    pd.testing.assert_frame_equal(mf.tl.survival(cells, saved(text), genes=GENES), expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("index_label", [False, "name"])
def test_expression_is_joined_by_patient(cells, cohort, tmp_path, transposed, index_label):
    expression = cohort.set_index("patient")[GENES].iloc[::-1]
    (expression.T if transposed else expression).to_csv(tmp_path / "expression.csv", index_label=index_label)
    table = mf.tl.survival(cells, cohort.drop(columns=GENES), expression=tmp_path / "expression.csv", genes=GENES)
    pd.testing.assert_frame_equal(table, mf.tl.survival(cells, cohort, genes=GENES))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time;event;HARM\n1,5;1;2\n", "Row 2 of 'time' holds '1,5'.*decimal"),
        ("time,event,HARM\n1,1,2\n3,2,1\n", "Row 3 of 'event' holds '2'"),
        ("time,event,HARM\n-1,1,2\n", "not negative"),
        ("months,event,HARM\n1,1,2\n", "time_key"),
        ("time,event,OTHER\n1,1,2\n", "HARM.*OTHER"),
        ("time,event,HARM,harm\n1,1,2,3\n", "twice"),
        ("time,event,HARM\n1,0,2\n", "No patient"),
        ("time,event,HARM\n1,1,2\n2,1,2,5\n3,1,4\n", "do not fit"),
    ],
)
def test_ambiguous_cohorts_name_the_cause(cells, tmp_path, text, message):
    (tmp_path / "cohort.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        mf.tl.survival(cells, tmp_path / "cohort.csv", genes=GENES)
    assert "survival" not in cells.uns


def test_results_survive_saving(cells, cohort, tmp_path):
    mf.tl.survival(cells, cohort, genes=GENES)
    mf.tl.markers(cells, "cell_type", layer={"rna": "X"})
    mf.tl.markers(cells, "cell_type", min_log2_fold_change=99, key_added="none")
    mf.tl.interaction_modules(cells, pd.DataFrame({"from": ["A"], "to": ["B"]}), genes=["A", "B"])
    cells.write(tmp_path / "cells.h5mu")
    stored = md.read_h5mu(tmp_path / "cells.h5mu").uns
    assert stored["none"]["table"].empty and stored["interaction_modules"]["table"].empty
    for key, part in [("survival", "curves"), ("survival", "table"), ("markers", "table")]:
        pd.testing.assert_frame_equal(
            stored[key][part], cells.uns[key][part], check_dtype=False, check_categorical=False
        )


@pytest.mark.parametrize("named", [{"time_key": "PFS_MONTHS"}, {"event_key": "PFS_STATUS"}])
def test_two_endpoints_are_not_mixed(cells, cohort, named):
    both = cohort.rename(columns={"time": "PFS_MONTHS", "event": "PFS_STATUS"}).assign(OS_MONTHS=90, OS_STATUS=1)
    with pytest.raises(ValueError, match="different endpoints"):
        mf.tl.survival(cells, both, genes=GENES, **named)
    table = mf.tl.survival(cells, both, genes=GENES, time_key="PFS_MONTHS", event_key="PFS_STATUS")
    plain = cohort.rename(columns={"time": "months"})
    pd.testing.assert_frame_equal(table, mf.tl.survival(cells, plain, genes=GENES, time_key="months"))


def test_a_patient_is_not_counted_twice(cells):
    patients = pd.DataFrame({"id": [f"p{i}" for i in range(20)], "time": range(1, 21), "event": 1, "A": range(20)})
    with pytest.raises(ValueError, match="occur twice"):
        mf.tl.survival(cells, pd.concat([patients, patients[:3]]), genes=["A"])

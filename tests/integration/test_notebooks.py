"""Runs each notebook with `TF_NLM_QUICK=1`. `make notebooks` runs them in full."""

import json

import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest

from tests.helpers.support import ROOT

MARKERS = {
    "3-language-models": [pytest.mark.dataset],
    "5-context": [pytest.mark.dataset, pytest.mark.network],
    "6-sequences": [pytest.mark.dataset, pytest.mark.network],
    "7-serving": [pytest.mark.dataset],
}
NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=MARKERS.get(path.stem, ()))
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.parametrize("path", NOTEBOOKS)
def test_notebook_runs_and_plots(path, monkeypatch):
    monkeypatch.setenv("TF_NLM_QUICK", "1")
    mpl.use("agg")
    cells = [x for x in json.loads(path.read_bytes())["cells"] if x["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells)
    exec("\n".join("".join(cell["source"]) for cell in cells), {"__name__": "notebook"})
    assert any(axes.has_data() for x in plt.get_fignums() for axes in plt.figure(x).axes)
    plt.close("all")

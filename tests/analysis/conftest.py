import pytest

from tests.analysis.benchmarks import read_once


@pytest.fixture(autouse=True)
def quick(request, monkeypatch):
    """Parses each config once, and draws only for the tests that look at pictures."""
    monkeypatch.setattr('mmengine.Config.fromfile', read_once)
    if 'pictures' not in request.node.name:
        monkeypatch.setattr('matplotlib.figure.Figure.savefig', lambda _, path, **__: path.touch())

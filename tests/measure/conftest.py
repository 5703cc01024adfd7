import pytest


@pytest.fixture(autouse=True)
def quick(request, monkeypatch, scratch):
    """Draws only for the tests that look at pictures."""
    if 'pictures' not in request.node.name:
        monkeypatch.setattr('matplotlib.figure.Figure.savefig', lambda _, path, **__: path.touch())

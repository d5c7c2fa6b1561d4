import gc

import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Trainers collect garbage several times in each run. Their cycles also hold optimizers, which go on listening."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
    gc.collect()


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)

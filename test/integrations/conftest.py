import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Trainers collect garbage several times in each run. Their cycles also hold optimizers, which go on listening."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
    gc.collect()

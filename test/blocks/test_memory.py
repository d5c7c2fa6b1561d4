import copy
import io

import pytest
import torch
from torch import nn

import backjac
from backjac import _memory, extensions
from backjac.blocks import ZeroBlock
from backjac.errors import MemoryLimitError
from test.checks import assert_refused


@pytest.fixture(autouse=True)
def _default_limit():
    yield
    _memory.set_memory_limit(None)


@pytest.mark.parametrize("size", [3, 3_000_000])
def test_results_are_ordinary_tensors(device, size):
    result = _memory.empty((size, 1), torch.zeros(1, dtype=torch.float16, device=device)).fill_(2)
    assert (result.shape, result.dtype, result.device) == ((size, 1), torch.float16, device)
    assert result.untyped_storage().nbytes() == 2 * size
    saved = io.BytesIO()
    torch.save(copy.deepcopy(result.detach_()), saved)
    saved.seek(0)
    assert torch.load(saved).eq(2).all() and result.share_memory_().eq(2).all()


def test_a_large_result_owns_its_memory():
    """So it can grow, and PyTorch gets the memory back when it dies."""
    result = _memory.empty([2_000_000], torch.zeros(1)).fill_(1)
    assert result.resize_(3_000_000)[:2_000_000].eq(1).all()


def test_other_platforms_get_no_advice(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    assert _memory._huge_page_adviser.__wrapped__() is None


def test_the_default_limit_is_what_the_device_holds(device):
    _memory.require_room(1000, device, "A result", "Ask for less.")
    _memory.require_room(10**18, torch.device("meta"), "A result", "Ask for less.")
    with pytest.raises(MemoryLimitError, match=r"A result would take 2\.5 PB, but .* Ask for less"):
        _memory.require_room(25 * 10**14, device, "A result", "Ask for less.")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (None, {"memory.max": "5000"}),
        ("0::/", {"memory.max": "max", "memory/memory.limit_in_bytes": "5000"}),
        ("0::/jobs/a:b", {"jobs/memory.max": "max", "jobs/a:b/memory.max": "5000", "jobs/c/memory.max": "1"}),
        ("0::/jobs/7/step", {"memory.max": "9000", "jobs/memory.max": "5000", "jobs/7/step/memory.max": "max"}),
        ("3:cpu:/other\n2:hugetlb,memory:/jobs/7", {"memory/jobs/memory.limit_in_bytes": "5000"}),
    ],
)
def test_a_container_lowers_the_limit(monkeypatch, tmp_path, membership, files):
    for name, text in (files | ({"own": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(_memory, "_CGROUP_ROOT", tmp_path)
    assert _memory._host_bytes.__wrapped__() == 5000


def test_cuda_counts_free_and_cached_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**9, 10**10))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 3 * 10**9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 10**9)
    for fits in 100, 3 * 10**9:
        _memory.require_room(fits, torch.device("cuda:0"), "It", "")
    with pytest.raises(MemoryLimitError, match=r"free memory of cuda:0 is 3\.0 GB"):
        _memory.require_room(4 * 10**9, torch.device("cuda:0"), "It", "")


def test_a_set_limit_holds_until_it_is_lifted():
    block = ZeroBlock(2, 10, torch.zeros(20))
    _memory.set_memory_limit(999)
    with pytest.raises(MemoryLimitError, match=r"\[2, 10, 20\] would take 1\.6 kB, but .* is 999 bytes"):
        block.dense()
    _memory.set_memory_limit(None)
    assert block.dense().shape == (2, 10, 20)


def wide():
    """Its dense factors take 4.3 MB, of which those of the biases are 1.4 MB."""
    return nn.Sequential(nn.Linear(2, 300), *(nn.Linear(300, 300) for _ in range(3)), nn.Linear(300, 2))


@pytest.mark.parametrize("kind", [extensions.KFAC, extensions.KFLR, extensions.KFRA])
def test_kronecker_factors_are_refused_together(kind):
    model, x = backjac.extend(wide()), torch.randn(3, 2)
    _memory.set_memory_limit(4_000_000)
    assert_refused(model, model(x).square().sum(), MemoryLimitError, r"4\.3 MB.*max_size", kind())
    with backjac.extract(kind(max_size=299)):
        model(x).square().sum().backward()


def test_the_rows_of_a_table_have_a_diagonal_factor_unless_a_head_shares_them():
    model, ids = backjac.extend(nn.Sequential(nn.Embedding(1000, 2), nn.Linear(2, 1000, False))), torch.arange(3)
    _memory.set_memory_limit(1_000_000)
    with backjac.extract(extensions.KFAC()):
        backjac.extend(table := nn.Embedding(1000, 2))(ids).square().sum().backward()
    assert table.weight.kfac[0].shape == (1000,)
    model[1].weight = model[0].weight
    assert_refused(model, model(ids).square().sum(), MemoryLimitError, r"4\.0 MB", extensions.KFAC())


def test_the_optimizer_needs_room_for_its_inverses():
    optimizer, x = backjac.optim.KFAC(model := wide()), torch.randn(3, 2)
    _memory.set_memory_limit(10_000_000)
    with pytest.raises(MemoryLimitError, match=r"13\.0 MB.*max_factor_size"):
        model(x).square().sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    optimizer.close()


def test_an_operator_is_refused_by_the_rows_that_its_factors_will_have():
    model, batch = wide(), (torch.randn(10, 2), torch.randn(10, 2))
    _memory.set_memory_limit(4_000_000)
    with pytest.raises(MemoryLimitError, match=r"4\.3 MB.*max_size"):
        backjac.operators.Kronecker(model, nn.MSELoss(), [batch] * 30, check_deterministic=False)
    operator = backjac.operators.Kronecker(model, nn.MSELoss(), batch)
    for dense in lambda: operator.factors, lambda: operator.eigenpairs(2):
        with pytest.raises(MemoryLimitError):
            dense()


def test_projections_are_refused():
    model, x = backjac.extend(nn.Linear(10, 10, False)), torch.randn(100, 10)
    _memory.set_memory_limit(10_000)
    for extension in extensions.ProjectedGrad(50), extensions.GradDot({model.weight: torch.ones(50, 10, 10)}):
        assert_refused(model, model(x).sum(), MemoryLimitError, r"20\.0 kB", extension)


def test_scores_are_refused_at_the_first_batch(tmp_path):
    model, batch, calls = nn.Linear(1, 1), (torch.randn(50, 1), torch.randn(50, 1)), []
    model.register_forward_hook(lambda *_: calls.append(None))
    _memory.set_memory_limit(500_000)
    with pytest.raises(MemoryLimitError, match=r"1\.0 MB.*top"):
        backjac.influence(model, nn.MSELoss(), [batch] * 100, batch)
    assert len(calls) < 20
    assert backjac.influence(model, nn.MSELoss(), [batch] * 2, batch, top=3)[0].shape == (50, 3)
    index = backjac.GradientIndex.build(tmp_path, model, nn.MSELoss(), [batch] * 2, curvature=None)
    _memory.set_memory_limit(19_000)
    with pytest.raises(MemoryLimitError, match=r"20\.0 kB"):
        index.scores(model, nn.MSELoss(), batch)


@pytest.mark.parametrize("limit", [0, -1, "1 GB", True, float("nan")])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="positive number of bytes"):
        _memory.set_memory_limit(limit)

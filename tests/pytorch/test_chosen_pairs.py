"""Chosen pairs under autograd, vmap, torch.compile and autocast."""

import pytest

import xpdist as xd

torch = pytest.importorskip("torch")

LEFT, RIGHT = torch.tensor([2, 0, 1, 0, 5]), torch.arange(12) % 3
NUMBERS = torch.tensor([[3, 1, -1, 1], [0, 7, 2, 11], [-1, -1, 4, -1], [5, 6, 8, 9], [10, 2, 3, 4]])
CALLS = {
    "groups": lambda x, y: xd.knn(x, y, k=2, groups=(LEFT, RIGHT), pad=True).values,
    "own groups": lambda x, y: xd.knn(y, k=2, groups=RIGHT).values + x.sum(),
    "candidates": lambda x, y: xd.knn(x, y, k=2, candidates=NUMBERS, pad=True, similarity=True).values,
    "farthest": lambda x, y: xd.knn(x, y, k=2, farthest=True).values,
    "bound": lambda x, y: xd.knn(x, y, k=4, min_similarity=0.3).values,
    "pairs": lambda x, y: xd.paired(x, y, pairs=(torch.arange(5)[:, None], NUMBERS)),
    "within": lambda x, y: xd.within(x, y, radius=LEFT + 1.5, groups=(LEFT, RIGHT)).values,
}


def rows(*lead):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(*lead, n, 3, dtype=torch.float64, generator=generator).requires_grad_() for n in (5, 12)
    ]


@pytest.mark.parametrize("name", CALLS)
def test_gradients(name):
    assert torch.autograd.gradcheck(lambda *given: CALLS[name](*given).nan_to_num(), rows(), fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_compiled_calls_agree(name):
    given, found = rows(), []
    for call in CALLS[name], torch.compile(CALLS[name], backend="aot_eager", fullgraph=True):
        with torch.autocast("cpu"):
            values = call(*given)
        found.append((values, *torch.autograd.grad(values.nansum(), given)))
    torch.testing.assert_close(*found, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "within"])
def test_mapped_calls_agree(name):
    given = rows(3)
    each = torch.stack([CALLS[name](*one) for one in zip(*given, strict=True)])
    torch.testing.assert_close(torch.vmap(CALLS[name])(*given), each, equal_nan=True)
    mapped = torch.vmap(torch.func.grad(lambda *one: CALLS[name](*one).nansum(), argnums=(0, 1)))(*given)
    torch.testing.assert_close(mapped, torch.autograd.grad(each.nansum(), given))


def test_labels_and_candidates_may_be_mapped():
    (x, y), labels = rows(), torch.stack([RIGHT, RIGHT.flip(0), RIGHT // 2])
    numbers = torch.stack([NUMBERS, NUMBERS.flip(0), NUMBERS // 2])

    def call(own, chosen):
        among = xd.knn(x, y, k=1, candidates=chosen, pad=True).indices
        return torch.cat([xd.knn(y, k=1, groups=own).indices, among])

    assert torch.equal(torch.vmap(call)(labels, numbers), torch.stack(list(map(call, labels, numbers))))


def test_an_absent_pair_gives_no_gradient():
    x = torch.tensor([[float("nan"), 0], [1, 1], [4, 5]], requires_grad=True)
    xd.paired(x, x, pairs=([1, -1, 2], [2, 1, -1]))[0].backward()
    torch.testing.assert_close(x.grad, torch.tensor([[0, 0], [-0.6, -0.8], [0.6, 0.8]]))


@pytest.mark.parametrize("search", [{"k": 2}, {"radius": 2.5}], ids=str)
def test_changing_the_indices_of_a_result_leaves_its_gradient_alone(search):
    x, y = rows()
    kept, changed = ((xd.knn if "k" in search else xd.within)(x, y, **search) for _ in range(2))
    changed.indices.numpy()[...] = 10**9
    torch.testing.assert_close(*(torch.autograd.grad(each.values.sum(), (x, y)) for each in (kept, changed)))

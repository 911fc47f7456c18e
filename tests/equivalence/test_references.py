import pytest

from tests.equivalence.families import COUNT, FAMILIES, branching, check, classifier


@pytest.mark.parametrize("size", [1, 2, 7, 32, COUNT])
@pytest.mark.parametrize("family", FAMILIES)
def test_float64(mode, family, size):
    report = check(family("float64"), modes=[mode], minibatch_size=size, epochs=2)
    assert f"{2 * -(-COUNT // size)} steps" in report


@pytest.mark.parametrize("size", [1, 32])
@pytest.mark.parametrize("family", FAMILIES)
def test_float32(mode, family, size):
    assert "gradients" in check(family("float32"), modes=[mode], minibatch_size=size)


@pytest.mark.parametrize(("family", "size"), [(classifier, 1), (branching, 7)])
def test_compiled_torch(family, size):
    """Attention is compiled in tests/examples."""
    assert "torch" in check(family("float64"), modes=["torch"], minibatch_size=size, epochs=2)

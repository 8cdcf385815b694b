"""Large fields with a short last axis take quicker loops, which give the bits of the plain ones."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import datapipe as dp
from datapipe.transforms import arithmetic

STEPS = [
    dp.CenterOfMass("x", "centre"),
    dp.Translate(["x"], "centre", subtract=True),
    dp.Scale(["v"], [0.3, 7, 1.1], divide=True),
    dp.Normalize(["v"], [1, 2, 3], [0.7, 3, 9]),
    dp.RandomRotate(["x"], ["v"], center=[1, 0, 2]),
    dp.RandomFlip(["x"], pseudovectors=["v"], axes=[0, 2]),
    dp.ConcatFields(["x", "p", "v"], "all"),
]


def transformed(data):
    for step in STEPS:
        step.set_generator(torch.Generator())
        data = step(data)
    return data


@settings(max_examples=60)
@given(
    samples=st.integers(1, 5),
    points=st.sampled_from([1, 7, 24, 50]),
    block=st.sampled_from([5, 64]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16]),
)
def test_the_quick_loops_give_the_bits_of_the_plain_ones(samples, points, block, dtype):
    x, v = torch.randn(2, samples, points, 3, generator=torch.Generator().manual_seed(points)).to(dtype)
    v[0, 0, 0] = torch.inf
    data = TensorDict(x=x, v=v, p=x[..., 0], batch_size=[samples])
    plain = transformed(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arithmetic, "_MANY", 1)
        patch.setattr(arithmetic, "_BLOCK", block)
        torch.testing.assert_close(dict(transformed(data)), dict(plain), rtol=0, atol=0, equal_nan=True)


def test_gradients_pass_through_large_fields():
    x = torch.ones(2, 5000, 3, requires_grad=True)
    dp.Normalize(["x"], [0, 0, 0], [1, 2, 4]).inverse(x).sum().backward()
    assert x.grad[1, -1].tolist() == [1, 2, 4]

"""Importing convolutions, pooling, attention, sorting and scatters."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphc as gx
from tests.helpers import Module
from tests.importers.from_torch.test_import import assert_imports, draw

ROWS = torch.tensor([2, 0, 2])


def test_a_convolutional_net():
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding="same", groups=2),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((4, 3)),
        nn.Flatten(2),
        nn.Conv1d(2, 2, 3, 2, 1, padding_mode="reflect"),
        nn.MaxPool1d(2, 1),
        nn.AvgPool1d(2),
    )
    assert_imports(module, draw(5, 2, 5, 6))


def attended(x):
    heads, attend = x[:, None], F.scaled_dot_product_attention
    seen = torch.ones(3, 3, dtype=torch.bool).triu(1)
    return attend(heads, heads, heads, is_causal=True)[:, 0] + attend(x, x, x, seen, scale=0.3)


def scattered(x):
    values, order = x.sort(1, descending=True)
    added = x.index_add(1, ROWS, values, alpha=2).scatter_add(2, order[:, :2], x.cumsum(-1)[:, :2])
    return added + torch.zeros_like(x).index_add_(1, ROWS, x)


@pytest.mark.parametrize("fn", [attended, scattered])
def test_functions(fn):
    assert_imports(Module(lambda module, x: fn(module.fc(x)), fc=nn.Linear(2, 4)), draw(5, 3, 2))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.cumsum(0),
        lambda x: x.sort(0).values,
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: F.conv1d(x.T[:, None], torch.ones(1, 1, 3), padding=1)[:, 0].T,
    ],
)
def test_they_may_not_run_along_the_examples(fn):
    with pytest.raises(gx.TraceError, match="mixes examples"):
        gx.from_torch(Module(lambda module, x: fn(x)), {"x": torch.ones(4, 3)})

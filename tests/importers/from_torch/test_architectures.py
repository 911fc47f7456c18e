"""Importing the ops that well-known architectures need."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphc as gx
from tests.helpers import Module
from tests.importers.from_torch.test_import import assert_imports, draw
from tests.torch_backend.models import assert_close

TURNS = torch.polar(torch.ones(5, 2).double(), draw(5, 2))


def rotated(x):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], 2, 2))
    return torch.view_as_real(pairs * TURNS[:3].view(1, 1, 3, 2)).flatten(3)


def routed(x):
    scores, experts = x.topk(2)
    return torch.zeros_like(x).scatter(3, experts, scores.softmax(3)).scatter(3, experts // 2, 1)


def reduced(x):
    index, source = x.argsort(-1)[..., :3] // 2, -x[..., 1:]
    for kind, includes_self in ("mean", True), ("amax", False), ("amin", True):
        x = x.scatter_reduce(3, index, source, kind, include_self=includes_self).sin()
    return x


def written(x):
    y = x.clone()
    y[:, :, [2, 0]] = x[:, :, :2].sin()
    y[torch.arange(x.shape[0]), x[:, :, 0, 0].argmax(1)] *= 2
    y[x[..., 0] > 1] = torch.arange(4.0).double()
    y[:, torch.tensor([True, False]), 1] = 0
    return y


# fmt: off
IMAGES = {
    "nearest": lambda x: F.interpolate(x, scale_factor=(2, 1.5)),
    "bilinear": lambda x: F.interpolate(x, (5, 3), mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, scale_factor=0.7, mode="bicubic", antialias=True),
    "linear": lambda x: F.interpolate(x[:, 0], 7, mode="linear"),
    "shuffle": lambda x: F.pixel_shuffle(x.view(-1, 4, 2, 3), 2),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x.relu(), (2, 3)),
    "volume": lambda x: F.max_pool3d(x[:, None], 2, 1, (1, 0, 1)),
    "response": lambda x: F.local_response_norm(x, 2, alpha=1),
    "distances": lambda x: torch.cdist(x, x.sin()) + torch.cdist(x, x, 1),
    "ranks": lambda x: x.median(3).values * torch.bucketize(x, torch.arange(2.0)).sum(3),
    "matrices": lambda x: torch.linalg.solve_triangular(
        x[..., :3], x, upper=True, unitriangular=True) * x[..., 1:].det()[..., None, None],
    "functions": lambda x: x.asinh() + (x * x + 2).acosh() + x.erfc() + x.hypot(x.cos())
        + x.copysign(x.cos()) + x.fmax(x.sin()),
    "data": lambda x: x * x.data,
    "rotated": rotated,
    "routed": routed,
    "reduced": reduced,
    "written": written,
}
# fmt: on


def test_ops():
    def forward(module, x):
        x = module.fc(x)
        return {name: fn(x) for name, fn in IMAGES.items()}

    torch.manual_seed(0)
    assert_imports(Module(forward, fc=nn.Linear(2, 4)), draw(5, 2, 3, 2))


def test_an_index_may_not_write_to_other_examples():
    def forward(module, x):
        y = x.clone()
        y[:, x.argmax(1)] = 0
        return y

    with pytest.raises(gx.TraceError, match="mixes examples"):
        gx.from_torch(Module(forward), draw(4, 3))


def test_bags():
    def forward(module, words):
        found = {mode: bag(words) for mode, bag in module.bags.items()}
        return found | {"weighted": module.bags.sum(words, None, words.double().cos())}

    bags = {
        mode: nn.EmbeddingBag(5, 2, mode=mode, padding_idx=0) for mode in ("sum", "mean", "max")
    }
    words = torch.tensor([[1, 2, 0], [0, 0, 0], [4, 3, 4]])
    assert_imports(Module(forward, bags=nn.ModuleDict(bags)), words)


def test_bags_by_offsets():
    bag = nn.EmbeddingBag(9, 2, mode="max", include_last_offset=True).double()
    words = [torch.tensor(x) for x in ([1, 8, 3, 3, 7], [6, 2, 5], [4, 8, 0, 1, 2, 7, 5])]
    offsets = [torch.tensor(x) for x in ([0, 2, 2, 5], [0, 3], [0, 0, 1, 4, 7])]
    net = gx.from_torch(bag, {"input": words[:2], "offsets": offsets[:2]}, batch_axis=None)
    found = net.run({"input": words, "offsets": offsets}, execution_mode="numpy")["output"]
    assert_close(dict(enumerate(found.to_list())), dict(enumerate(map(bag, words, offsets))))


def test_a_causal_mask_that_a_transformer_inspects():
    def forward(module, x):
        return module.encoder(x, mask=torch.ones(3, 3).tril().log().double())

    layer = nn.TransformerEncoderLayer(2, 1, 2, dropout=0, batch_first=True)
    assert_imports(
        Module(forward, encoder=nn.TransformerEncoder(layer, 1, None, False)), draw(4, 3, 2)
    )


def test_noise_has_torchs_distributions():
    def forward(module, x):
        return {
            "normal": torch.distributions.Normal(x, 2 * x).rsample() + torch.normal(x, 0.5),
            "uniform": torch.empty_like(x).uniform_(-1, 3),
            "gumbel": F.gumbel_softmax(x.log(), hard=True),
            "integers": torch.randint_like(x, 2, 5),
            "choice": torch.multinomial(x, 1).double(),
        }

    x = torch.tensor([[0.25, 1.0]]).expand(20000, 2)
    torch.manual_seed(0)
    found = gx.from_torch(Module(forward), x[:2]).run(x, execution_mode="numpy")
    for name, expected in forward(None, x).items():
        for moment in torch.mean, torch.std:
            ours = moment(torch.tensor(found[name]), 0).double()
            torch.testing.assert_close(ours, moment(expected, 0).double(), atol=0.06, rtol=0)


@pytest.mark.parametrize("mode", ["numpy", "llvm"])
def test_a_loss_over_the_minibatch(mode):
    def forward(module, x, words):
        logits = module.fc(x)
        loss = F.cross_entropy(logits.view(-1, 3), words.view(-1), ignore_index=-1)
        return logits, None, loss + logits.square().mean().sqrt() + logits.sum() / x.shape[0]

    module = Module(forward, fc=nn.Linear(2, 3)).double()
    data = {"x": draw(3, 2, 2), "words": torch.tensor([[1, -1], [0, 2], [-1, -1]])}
    net = gx.from_torch(module, data)
    loss = module(*data.values())[2]
    assert_close(
        net.run(data, outputs="output_2", execution_mode=mode), {"output_2": loss.expand(3)}
    )
    loss.backward()
    torch.optim.SGD(module.parameters(), 1).step()
    net.learn(data, minimize="output_2", optimizer=gx.SGD(1), minibatch_size=3, execution_mode=mode)
    assert_close(net.state_dict(), module.state_dict())


def test_a_module_whose_train_is_its_training_loop():
    class Learner(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if self.training else 1)

        def train(self, positive, negative):
            raise AssertionError

    module, x = Learner(2, 2).double(), draw(3, 2)
    found = gx.from_torch(module, x).run(x, execution_mode="numpy")
    assert_close(found, {"output": module(x) / 2})

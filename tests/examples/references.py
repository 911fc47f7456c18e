"""The examples again in plain PyTorch, each looping over its minibatch."""

import torch
from torch import nn
from torch.nn import functional

from examples import accumulators, attention, tagger, tree_lstm, voxels


class Tagger(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.embed = nn.Embedding(tagger.WORDS, 8)
        self.forward_cell, self.backward_cell = nn.RNNCell(8, hidden), nn.RNNCell(8, hidden)
        self.out = nn.Linear(2 * hidden, tagger.TAGS)

    def forward(self, sentences):
        return [self.tag(self.embed(words)) for words in sentences]

    def tag(self, vectors):
        ahead = self.read(self.forward_cell, vectors)
        behind = self.read(self.backward_cell, vectors.flip(0)).flip(0)
        return self.out(torch.cat([ahead, behind], dim=1))

    @staticmethod
    def read(cell, vectors):
        states = [None]
        for vector in vectors:
            states.append(cell(vector, states[-1]))
        return torch.stack(states[1:])


class Voxels(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(voxels.FEATURES, voxels.CHANNELS)
        self.norm = nn.BatchNorm1d(voxels.CHANNELS)

    def forward(self, clouds):
        rows = torch.relu(self.norm(self.fc(torch.cat(clouds))))
        return torch.stack([part.amax(0) for part in rows.split([len(x) for x in clouds])])


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        layers = {x: nn.Linear(width, width) for x in ("query", "key", "value", "up", "down")}
        self.block = nn.ModuleDict(layers | {"norm": nn.LayerNorm(width)})
        self.embed, self.out = nn.Embedding(attention.WORDS, width), nn.Linear(width, 2)

    def forward(self, sentences):
        return [self.judge(self.embed(words)) for words in sentences]

    def judge(self, x):
        block = self.block
        read = functional.scaled_dot_product_attention(block.query(x), block.key(x), block.value(x))
        x = block.norm(x + read)
        return self.out(x + block.down(functional.gelu(block.up(x))))


class TreeLSTM(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.embed, self.out = nn.Embedding(len(tree_lstm.SYMBOLS), size), nn.Linear(size, 2)
        self.cell = nn.Module()
        self.cell.from_input = nn.Linear(size, 4 * size)
        self.cell.from_children = nn.Linear(size, 3 * size, bias=False)
        self.cell.from_child = nn.Linear(size, size, bias=False)

    def forward(self, symbols, children):
        trees = zip(symbols, children, strict=True)
        return torch.stack([self.out(self.state(*tree, row=-1)[0]) for tree in trees])

    def state(self, symbols, children, row):
        x = self.embed(symbols[row])
        below = [self.state(symbols, children, child) for child in children[row] if child >= 0]
        enter, new, show, keep = self.cell.from_input(x).chunk(4)
        more = self.cell.from_children(sum((h for h, _ in below), torch.zeros_like(x))).chunk(3)
        memory = torch.sigmoid(enter + more[0]) * torch.tanh(new + more[1])
        for h, c in below:
            memory = memory + torch.sigmoid(keep + self.cell.from_child(h)) * c
        return torch.sigmoid(show + more[2]) * torch.tanh(memory), memory


class Accumulators(nn.Module):
    """`draws` holds `[max_steps, choices]` of noise for each trial, in the order of learning."""

    def __init__(self, draws, inhibition, contrast):
        super().__init__()
        choices = draws.shape[-1]
        self.gain, self.leak = nn.Parameter(torch.ones(choices)), nn.Parameter(torch.ones(()))
        self.draws, self.inhibition, self.contrast = list(torch.tensor(draws)), inhibition, contrast
        self.others = 1 - torch.eye(choices, dtype=torch.float64)

    def forward(self, stimuli):
        return torch.stack([self.trial(stimulus, self.draws.pop(0))[0] for stimulus in stimuli])

    def trial(self, stimulus, draws):
        dt, x, steps = accumulators.DT, torch.zeros_like(stimulus), 0
        while x.max() < accumulators.THRESHOLD and steps < len(draws):
            evidence = self.gain * stimulus * dt + accumulators.NOISE * dt**0.5 * draws[steps]
            rivals = self.others @ (self.contrast * evidence + self.inhibition * dt * x)
            x, steps = x + evidence - self.leak * dt * x - rivals, steps + 1
        return x, steps

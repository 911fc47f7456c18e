"""Layers: weights and ordinary functions of ops. Weights cross to and from PyTorch unchanged."""

from graphc.nn.basic import Dropout, Embedding, Linear
from graphc.nn.layer import Layer
from graphc.nn.memory import EpisodicMemory
from graphc.nn.normalization import BatchNorm, LayerNorm
from graphc.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from graphc.nn.sequential import Sequential

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BatchNorm",
    "Dropout",
    "Embedding",
    "EpisodicMemory",
    "GRUCell",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "Linear",
    "RNNCell",
    "Sequential",
]

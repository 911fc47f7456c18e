"""Layers: weights and ordinary functions of ops. Weights cross to and from PyTorch unchanged."""

from graphc.nn.attention import MultiheadAttention, TransformerEncoderLayer
from graphc.nn.basic import Dropout, Embedding, Linear
from graphc.nn.convolution import Conv1d, Conv2d, ConvTranspose2d
from graphc.nn.layer import Layer
from graphc.nn.memory import EpisodicMemory
from graphc.nn.normalization import BatchNorm, BatchNorm2d, LayerNorm
from graphc.nn.pooling import AdaptiveAvgPool2d, AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d
from graphc.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from graphc.nn.sequential import Sequential

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "EpisodicMemory",
    "GRUCell",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MultiheadAttention",
    "RNNCell",
    "Sequential",
    "TransformerEncoderLayer",
]

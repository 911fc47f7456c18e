"""Compose a model for one example; graphc batches it and compiles it for CPU or GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphc import linalg, nn, ops, random, stats
from graphc.composition import Composition
from graphc.control import cond, fold, scan, while_loop
from graphc.derivatives import grad, hessian, jacobian
from graphc.driver.backends import ExecutionMode
from graphc.errors import (
    BackendError,
    DivergenceError,
    GraphcError,
    InputError,
    ShapeError,
    TraceError,
)
from graphc.learning.history import History
from graphc.learning.optimizers import SGD, Adam, AdamW, Optimizer
from graphc.learning.options import LearningScale
from graphc.llvm.runtime.threads import get_num_threads, set_num_threads
from graphc.marks import each
from graphc.ops import (
    abs,
    all,
    any,
    arange,
    argmax,
    argmin,
    astype,
    broadcast_to,
    ceil,
    clip,
    concat,
    cos,
    elu,
    erf,
    exp,
    expand_dims,
    expm1,
    floor,
    gelu,
    isfinite,
    isinf,
    isnan,
    leaky_relu,
    length,
    lgamma,
    log,
    log1p,
    log_ndtr,
    log_sigmoid,
    log_softmax,
    logaddexp,
    logsumexp,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    one_hot,
    ones,
    ones_like,
    outer,
    power,
    relu,
    reshape,
    round,
    sigmoid,
    sign,
    silu,
    sin,
    softmax,
    softplus,
    sqrt,
    square,
    squeeze,
    stack,
    stop_gradient,
    sum,
    tanh,
    training,
    transpose,
    var,
    where,
    zeros,
    zeros_like,
)
from graphc.ragged import Ragged
from graphc.value import Value, asarray

if TYPE_CHECKING:
    from graphc import testing as testing
    from graphc.fitting import Fit, fit
    from graphc.importers.psyneulink import from_psyneulink as from_psyneulink
    from graphc.importers.psyneulink import to_psyneulink as to_psyneulink
    from graphc.importers.torch import from_torch as from_torch
    from graphc.loading import load
    from graphc.population import Population

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "BackendError",
    "Composition",
    "DivergenceError",
    "ExecutionMode",
    "Fit",
    "GraphcError",
    "History",
    "InputError",
    "LearningScale",
    "Optimizer",
    "Population",
    "Ragged",
    "ShapeError",
    "TraceError",
    "Value",
    "abs",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "asarray",
    "astype",
    "broadcast_to",
    "ceil",
    "clip",
    "concat",
    "cond",
    "cos",
    "each",
    "elu",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "fit",
    "floor",
    "fold",
    "gelu",
    "get_num_threads",
    "grad",
    "hessian",
    "isfinite",
    "isinf",
    "isnan",
    "jacobian",
    "leaky_relu",
    "length",
    "lgamma",
    "linalg",
    "load",
    "log",
    "log1p",
    "log_ndtr",
    "log_sigmoid",
    "log_softmax",
    "logaddexp",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "nn",
    "one_hot",
    "ones",
    "ones_like",
    "ops",
    "outer",
    "power",
    "random",
    "relu",
    "reshape",
    "round",
    "scan",
    "set_num_threads",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "stats",
    "stop_gradient",
    "sum",
    "tanh",
    "training",
    "transpose",
    "var",
    "where",
    "while_loop",
    "zeros",
    "zeros_like",
]

# These are imported on first use: some need optional libraries, and the rest would slow `import`.
_LAZY = {
    "Fit": "graphc.fitting",
    "Population": "graphc.population",
    "fit": "graphc.fitting",
    "from_psyneulink": "graphc.importers.psyneulink",
    "from_torch": "graphc.importers.torch",
    "load": "graphc.loading",
    "to_psyneulink": "graphc.importers.psyneulink",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("graphc.testing")
    if name == "__version__":
        return import_module("importlib.metadata").version("graphc")
    if name not in _LAZY:
        raise AttributeError(f"module 'graphc' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)

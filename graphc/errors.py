"""The errors that graphc raises."""


class GraphcError(Exception):
    """The base of every graphc error."""


class ShapeError(GraphcError, ValueError):
    """Values were composed whose shapes or dtypes do not fit together."""


class InputError(GraphcError, ValueError):
    """Data, a name, an option or a file is not what the call needs."""


class TraceError(GraphcError):
    """Python did something with a symbolic value that a graph cannot record."""


class BackendError(GraphcError):
    """An execution mode cannot do what was asked on this machine."""


class DivergenceError(GraphcError):
    """Learning reached a loss or a weight that is not finite."""


class MissingExtraError(BackendError, ImportError):
    """An optional dependency is not installed."""

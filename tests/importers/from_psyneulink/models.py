"""Small PsyNeuLink models, and the comparison of an import with the live original."""

import warnings

import numpy as np
import pytest

import graphc as gx
from tests.helpers import close

pnl = pytest.importorskip("psyneulink")

EXAMPLES = 5


def layer(name, size, function=None, kind=None, **options):
    kind = kind or pnl.ProcessingMechanism
    return kind(name=name, input_shapes=size, function=function or pnl.Linear(), **options)


def link(sender, receiver, **options):
    """A projection with random weights, between mechanisms or ports."""
    ports = getattr(sender, "output_port", sender), getattr(receiver, "input_port", receiver)
    shape = [len(port.defaults.value) for port in ports]
    matrix = np.random.default_rng(shape).uniform(-1, 1, shape)
    return pnl.MappingProjection(sender, receiver, matrix=matrix, **options)


def compose(nodes, projections, learning_rate=0.1, **options):
    comp = pnl.AutodiffComposition(learning_rate=learning_rate, **options)
    comp.add_nodes(nodes)
    for projection in projections:
        comp.add_projection(projection, projection.sender, projection.receiver)
    return comp


class Chain:
    """Three layers, of which tests change the middle one, the projections or the composition."""

    def __init__(self, hidden=None, first=None, **options):
        self.input, self.output = layer("input", 3), layer("output", 2, pnl.Logistic())
        self.hidden = hidden or layer("hidden", 4, pnl.Logistic())
        self.projections = [
            link(self.input, self.hidden, **{"name": "first", **(first or {})}),
            link(self.hidden, self.output, name="second"),
        ]
        self.comp = compose([self.input, self.hidden, self.output], self.projections, **options)
        self.inputs, self.targets = data(self.input), data(self.output, low=0)


def data(*mechanisms, low=-1):
    """Random examples for each port of each mechanism."""
    rng = np.random.default_rng(len(mechanisms))
    return {
        mechanism: [rng.uniform(low, 1, (EXAMPLES, len(x))) for x in mechanism.defaults.variable]
        for mechanism in mechanisms
    }


def for_graphc(data):
    return {
        f"{mechanism.name}:{i}" if len(ports) > 1 else mechanism.name: examples
        for mechanism, ports in data.items()
        for i, examples in enumerate(ports)
    }


def by_trial(data):
    return {x: [list(trial) for trial in zip(*ports, strict=True)] for x, ports in data.items()}


def import_silently(comp):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return gx.from_psyneulink(comp)


def assert_runs_alike(net, comp, inputs):
    comp.run(by_trial(inputs))
    ours = net.run(for_graphc(inputs))
    theirs = list(zip(*comp.results[-EXAMPLES:], strict=True))
    for name, expected in zip(net.outputs, theirs, strict=True):
        close(ours[name], np.array([np.asarray(row, float) for row in expected]))


def learn_in_psyneulink(comp, inputs, targets, **options):
    """Each step's loss."""
    by_port = {
        port: examples
        for mechanism, ports in targets.items()
        for port, examples in zip(mechanism.output_ports, ports, strict=True)
    }
    before = len(comp.torch_losses) if comp.loss_mechs_map else 0
    mode = pnl.ExecutionMode.PyTorch
    comp.learn(by_trial(inputs), targets=by_port, execution_mode=mode, **options)
    return np.ravel(comp.torch_losses[before:])


def matrix(projection, comp):
    return (projection._proxy or projection).parameters.matrix.get(comp)


def assert_learns_alike(comp, inputs, targets, projections, modes=("llvm",), **options):
    imports = [import_silently(comp) for _ in modes]
    expected = learn_in_psyneulink(comp, inputs, targets, **options)
    for mode, (net, taught) in zip(modes, imports, strict=True):
        examples = for_graphc(inputs), for_graphc(targets)
        taught |= {"retain": {"losses": "optimization_step"}, "execution_mode": mode}
        close(net.learn(*examples, **taught, **options).losses, expected)
        for projection in projections:
            close(net.state_dict()[projection.name], matrix(projection, comp))
    return net

"""Response conflict in the Stroop task (Botvinick et al., 2001), built in PsyNeuLink and imported.

The figure shows the model's main effect, that an incongruent word raises conflict, and then how
that depends on the strength of the task's units. Needs `graphc[psyneulink,plot]`.
"""

import numpy as np
import psyneulink as pnl
from matplotlib.figure import Figure

import graphc as gx

WORDS = {"congruent": [1, 0, 0], "neutral": [0, 0, 1], "incongruent": [0, 1, 0]}
RED, BLANK, NAME_THE_COLOUR = [1, 0, 0], [0, 0, 0], [1, 0]
SETTLING, CYCLES = 500, 1000


def build():
    """The composition, in which a trial is one cycle, and the parts that are needed by name."""

    def pool(name, size, bias=0.0, **options):
        return pnl.RecurrentTransferMechanism(
            name=name,
            input_shapes=size,
            function=pnl.Logistic(x_0=bias),
            hetero=-2.0,
            integrator_mode=True,
            integration_rate=0.01,
            **options,
        )

    conflict = {pnl.VARIABLE: (pnl.OWNER_VALUE, 0), pnl.FUNCTION: lambda x: 4 * x[0] * x[1]}
    colours, words, task = pool("colours", 3, 4.0), pool("words", 3, 4.0), pool("task", 2)
    response = pool("response", 2, output_ports=[pnl.RESULT, conflict])
    comp = pnl.Composition()
    for name, layer in {"ink": colours, "text": words, "instruction": task}.items():
        source = pnl.ProcessingMechanism(name=name, input_shapes=layer.recurrent_size)
        comp.add_linear_processing_pathway([source, layer])
    comp.add_node(response)

    def both_ways(a, b, matrix):
        ways = (a, b, matrix), (b, a, matrix.T)
        return [comp.add_projection(pnl.MappingProjection(x, y, matrix=m)) for x, y, m in ways]

    responding = []
    for unit, (layer, strength) in enumerate([(colours, 1.5), (words, 2.5)]):
        both_ways(task, layer, 4.0 * np.outer(np.eye(2)[unit], np.ones(3)))
        responding += both_ways(layer, response, strength * np.eye(3, 2))
    return comp, task, response, responding


def conflict_by_word(model, response, responding, mode):
    """For each kind of word, the conflict in each cycle. `model` is a net or a population."""

    def show(ink, text, cycles):
        stimulus = zip(model.inputs, (ink, text, NAME_THE_COLOUR), strict=True)
        inputs = {name: np.tile(row, (cycles, 1)) for name, row in stimulus}
        node = f"{response.name}:1"
        return model.run(inputs, outputs=node, execution_mode=mode)[node][..., 0]

    start = model.state_dict()
    weights = {projection.name: start[projection.name] for projection in responding}
    model.load_state_dict({name: 0 * matrix for name, matrix in weights.items()}, strict=False)
    show(BLANK, BLANK, SETTLING)  # the instruction takes hold while responses are cut off
    settled, curves = model.state_dict() | weights, {}
    for kind, word in WORDS.items():
        model.load_state_dict(settled)
        curves[kind] = show(RED, word, CYCLES)
    model.load_state_dict(start)
    return curves


def main(mode="llvm", members=64, figure="conflict_monitoring.png"):
    comp, task, response, responding = build()
    gain = f"{task.name}.gain"
    net, _ = gx.from_psyneulink(comp, parameters=[gain])
    curves = conflict_by_word(net, response, responding, mode)

    gains = np.linspace(0.5, 2, members)
    population = gx.Population.repeat(net, members)
    population.load_state_dict({gain: gains}, strict=False)
    swept = conflict_by_word(population, response, responding, mode)

    canvas = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = canvas.subplots(1, 2)
    for kind in WORDS:
        left.plot(curves[kind], label=kind)
        right.plot(gains, swept[kind].mean(axis=1))
        print(f"{kind + ':':13}mean conflict {curves[kind].mean():.3f}")
    left.set(xlabel="cycle", ylabel="conflict", title="Naming a colour")
    right.set(xlabel="gain of the task's units", ylabel="mean conflict", title=f"{members} models")
    left.legend()
    canvas.savefig(figure)
    return curves, swept


if __name__ == "__main__":
    main()

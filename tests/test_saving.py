"""Saving, loading and copying, and files that must be refused."""

import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import graphc as gx
from graphc.ir.elementwise import RULES
from graphc.limits import MAX_NESTING, MAX_OPERATIONS
from graphc.saving import files, graphs
from tests import test_control, test_ops, test_ragged_ops
from tests.helpers import as_data, close, rows, sample

VERSION_1 = Path(__file__).parent / "samples" / "version-1.safetensors"
RNG = np.random.default_rng(0)
WORDS = [RNG.integers(5, size=n) for n in (3, 1, 0, 4, 2, 2, 5)]
TARGETS = RNG.normal(size=(7, 2))
LESSON = {"minibatch_size": 3, "shuffle": True}


def tagger():
    """Weights, statistics, memory, noise and a loop."""
    net = gx.Composition(dtype="float64", seed=3, retain={"losses": "trial"})
    x = net.add("table", gx.nn.Embedding(5, 3))(net.input("words", ("t",), "int64"))
    x = net.add("drop", gx.nn.Dropout(0.3))(net.add("norm", gx.nn.BatchNorm(3))(x))
    cell = net.add("cell", gx.nn.GRUCell(3, 2))
    h = net.node("h", gx.scan(lambda h, x: (cell(x, h), None), gx.zeros(2), x)[0])
    memory = net.add("em", gx.nn.EpisodicMemory(4, {"key": 2}, {"key": 1}, decay=0.1))
    net.node("y", h + memory(key=h)["key"] + 0.1 * gx.random.normal(2))
    return net


def trained(mode="numpy"):
    net = tagger()
    net.learn(
        WORDS, TARGETS, optimizer=gx.Adam(0.05, rates={"cell": 0.02}), **LESSON, execution_mode=mode
    )
    net.run(WORDS, execution_mode=mode)
    return net


def reloaded(net, folder):
    net.save(folder / "net.safetensors")
    return gx.load(folder / "net.safetensors")


def assert_same_weights(net, other):
    assert list(net.state_dict()) == list(other.state_dict())
    for ours, theirs in zip(net.state_dict().values(), other.state_dict().values(), strict=True):
        close(ours, theirs)


@pytest.mark.parametrize(
    "duplicate",
    [reloaded, lambda net, _: copy.deepcopy(net), lambda net, _: pickle.loads(pickle.dumps(net))],
    ids=["file", "deepcopy", "pickle"],
)
def test_a_copy_goes_on_as_the_original_does(mode, duplicate, tmp_path):
    net = trained()
    twin = duplicate(net, tmp_path)
    assert str(twin) == str(net)
    losses = twin.learn(WORDS, TARGETS, **LESSON, execution_mode=mode).losses
    assert_same_weights(net, trained())
    close(losses, net.learn(WORDS, TARGETS, **LESSON, execution_mode="numpy").losses)
    close(twin.run(WORDS, execution_mode=mode)["y"], net.run(WORDS, execution_mode="numpy")["y"])
    assert_same_weights(twin, net)
    twin.reset_state()
    assert not twin.state_dict()["em.key"].any()
    with pytest.raises(gx.InputError, match="name of a layer"):
        twin.input("drop", 1)


def test_learning_goes_on_in_a_new_process(tmp_path):
    net, path = trained("torch-eager"), tmp_path / "net.safetensors"
    net.save(path)
    script = (
        "import sys, graphc as gx\n"
        "net = gx.load(sys.argv[1])\n"
        f"data = {[words.tolist() for words in WORDS]}, {TARGETS.tolist()}\n"
        f"net.learn(*data, **{LESSON}, execution_mode='numpy')\n"
        "net.save(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    net.learn(WORDS, TARGETS, **LESSON, execution_mode="torch-eager")
    assert_same_weights(gx.load(path), net)


def test_every_traced_graph_loads(tmp_path):
    cases = test_ops.CASES | test_ragged_ops.CASES | test_control.CASES
    for name, (fn, _, *shapes) in cases.items():
        net = gx.Composition(dtype="float64")
        net.node("y", fn(*(net.input(f"x{i}", shape) for i, shape in enumerate(shapes))))
        data = {f"x{i}": as_data(sample(shape, RNG), shape) for i, shape in enumerate(shapes)}
        results = [x.run(data, execution_mode="numpy")["y"] for x in (net, reloaded(net, tmp_path))]
        np.testing.assert_equal(*map(rows, results), err_msg=name)


def test_every_elementwise_op_has_a_name_in_the_format():
    assert set(RULES) == graphs.ELEMENTWISE_OPS


def test_chosen_outputs_and_odd_arrays_survive(tmp_path):
    net = gx.Composition()
    net.state("flags", [True, False])
    net.parameter("none", np.zeros((0, 2)), trainable=False)
    net.node("b", net.node("a\n✓", net.input("x", 3) * [np.inf, -0.0, 1e-40] - np.inf))
    net.outputs = ["a\n✓"]
    twin = reloaded(net, tmp_path)
    np.testing.assert_equal(twin.state_dict(), net.state_dict())
    result = twin.run([[-1, 1, 1]], execution_mode="numpy")
    assert {name: x.tolist() for name, x in result.items()} == {"a\n✓": [[-np.inf] * 3]}


def test_deep_copies_made_together_still_share_weights():
    net = tagger()
    twin, part = copy.deepcopy([net, net.select(outputs="h")])
    part.load_state_dict({"norm.bias": np.ones(3)}, strict=False)
    close(twin.state_dict()["norm.bias"], np.ones(3))
    close(net.state_dict()["norm.bias"], np.zeros(3))


def test_a_chain_of_a_thousand_layers(tmp_path):
    net = gx.Composition(dtype="float64")
    y, expected = net.input("x", 2), np.ones((1, 2))
    for i in range(1000):
        y = net.node(f"y{i}", y + gx.tanh(net.add(f"fc{i}", gx.nn.Linear(2, 2))(y)) / 100)
    weights = net.state_dict()
    for i in range(1000):
        expected = (
            expected + np.tanh(expected @ weights[f"fc{i}.weight"].T + weights[f"fc{i}.bias"]) / 100
        )
    twin = copy.deepcopy(reloaded(net, tmp_path).select(inputs="x"))
    close(twin.run(np.ones((1, 2)), execution_mode="numpy")["y999"], expected)


def test_a_file_of_version_1(mode):
    """It holds an embedding, a linear layer, a scan, a state, a while loop and a branch."""
    stored = safetensors.numpy.load_file(VERSION_1)
    table, weight, bias, memory = (
        stored[f"variable:{name}"] for name in ("table.weight", "fc.weight", "fc.bias", "memory")
    )
    examples, expected = [[0, 3, 1], [], [2, 2]], {"y": [], "halvings": []}
    for words in examples:
        h = memory
        for x in table[words]:
            h = np.tanh(x @ weight.T + bias + h)
        size, steps = np.abs(h).max(), 0
        while size > 0.1 and steps < 8:
            size, steps = size / 2, steps + 1
        expected["y"].append(np.exp(h) / np.exp(h).sum() if words else np.array([1.0, 2.0]))
        expected["halvings"].append(steps)
        memory = 0.5 * memory + h

    net = gx.load(VERSION_1)
    results = net.run(examples, execution_mode=mode)
    close(results["y"], expected["y"])
    assert results["halvings"].tolist() == expected["halvings"]
    close(net.state_dict()["memory"], memory)
    assert (type(net.optimizer), net.optimizer.lr, net.seed) == (gx.Adam, 0.01, 7)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "net.safetensors"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(OSError, match="No space"):
        tagger().save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


def test_a_killed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "net.safetensors"
    path.write_bytes(b"old")
    script = (
        "import os, sys, graphc as gx\n"
        "os.fsync = lambda _: os._exit(9)\n"
        "gx.Composition().save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert path.read_bytes() == b"old"


def refused(path, data, message):
    path.write_bytes(data)
    with pytest.raises(gx.InputError, match=message):
        gx.load(path)


def test_truncated_damaged_foreign_and_newer_files(tmp_path):
    path, data = tmp_path / "net.safetensors", VERSION_1.read_bytes()
    for end in (0, 5, 100, len(data) - 1):
        refused(path, data[:end], "truncated")
    refused(path, data[:-1] + bytes([data[-1] ^ 1]), "checksum")
    refused(path, data.replace(b"tanh", b"sqrt"), "checksum")
    refused(path, pickle.dumps({"w": 1}), "not a safetensors file")
    refused(path, safetensors.numpy.save({"w": np.ones(2)}), "graphc did not write")
    refused(path, data.replace(b'"version":"1"', b'"version":"9"'), "version 9.*Upgrade")


def edited(edit):
    """The file of a small model after `edit(description)`, with a checksum that matches."""
    net = gx.Composition()
    x = net.input("x", ("t", 4))
    net.node(
        "y", gx.tanh(x[1:].reshape(-1, 2, 2)).sum(0) + net.parameter("w", np.ones((3, 2)))[[0, 2]]
    )
    description, tensors = files.unpack(net.__getstate__())
    edit(description)
    return files.pack(description, tensors)


def first(description, name):
    return next(entry for entry in description["graph"] if entry[0] == name)


def rename(name, new):
    return lambda description: first(description, name).__setitem__(0, new)


def set_attributes(op, **attributes):
    return lambda description: first(description, op)[2].update(attributes)


def nest_deeply(description):
    graph = description["graph"]
    value = 1
    for _ in range(MAX_NESTING + 1):
        graph += [["scope", [], {}], ["capture", [len(graph), value], {}]]
        value = len(graph) - 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (rename("tanh", "os.system"), "unknown 'os.system'"),
        (rename("tanh", "not"), "does not take this dtype"),
        (rename("maximum", "minimum"), "not the length of an axis"),
        (lambda d: first(d, "tanh")[1].__setitem__(0, 10**6), "later op"),
        (set_attributes("reshape", shape=[2, None, 2]), "does not verify"),
        (set_attributes("reduce", axes="all"), "wrong attributes"),
        (set_attributes("named", name="z"), "not a node"),
        (set_attributes("placeholder", role="step"), "not an input"),
        (lambda d: d["graph"][1][2].update(shape=[None, 2**40]), "above the limit"),
        (lambda d: d["graph"][1][2].update(shape=[None] + [1] * 16), "limit"),
        (lambda d: d["variables"].clear(), "not declared"),
        (lambda d: d["graph"].extend([["scope", [], {}]] * MAX_OPERATIONS), "more ops than"),
        (nest_deeply, "nested deeper"),
        (lambda d: d["optimizer"].update(kind="eval"), "optimizer"),
        (lambda d: d.update(outputs=["z"]), "no node called 'z'"),
        (lambda d: d.pop("seed"), "damaged"),
    ],
)
def test_a_graph_that_does_not_verify(tmp_path, edit, message):
    refused(tmp_path / "net.safetensors", edited(edit), message)


def test_planned_memory_has_a_limit(tmp_path):
    net = gx.Composition()
    x = y = net.input("x", 2**14)
    for _ in range(1024):
        y = gx.tanh(y)
    net.node("y", y)
    description, tensors = files.unpack(net.__getstate__())
    first(description, "placeholder")[2]["shape"] = [2**28]  # 1 GiB a value
    refused(tmp_path / "net.safetensors", files.pack(description, tensors), "limit of 1,024 GiB")

    y = gx.outer(x, x)
    for _ in range(1024):
        y = gx.tanh(y)
    with pytest.raises(gx.InputError, match="limit of 1,024 GiB"):
        net.node("large", y)
    assert net.outputs == ["y"]


def test_an_edited_index_is_checked(tmp_path, mode):
    def read_too_far(description):
        first(description, "add")[0] = "sub"  # the rows of `x[1:]` now start at -1

    path = tmp_path / "net.safetensors"
    path.write_bytes(edited(read_too_far))
    with pytest.raises(gx.InputError, match="example 1"):
        gx.load(path).run([np.ones((1, 4)), np.ones((3, 4))], execution_mode=mode)


def test_any_small_edit_is_refused_or_runs(tmp_path):
    """Every operand and number in the graph is changed in turn. Only our own errors may follow."""
    description, tensors = files.unpack(VERSION_1.read_bytes())
    path, text, refusals = tmp_path / "net.safetensors", json.dumps(description), 0
    for place, (_, operands, attributes) in enumerate(description["graph"]):
        spots = [(1, i) for i in range(len(operands))]
        spots += [(2, key) for key, x in attributes.items() if type(x) is int]
        for part, key in spots:
            for change in (-1, 1):
                damaged = json.loads(text)
                damaged["graph"][place][part][key] += change
                path.write_bytes(files.pack(damaged, tensors))
                try:
                    gx.load(path).run([[0, 3, 1], []], execution_mode="numpy")
                except gx.InputError:
                    refusals += 1
    assert refusals > len(description["graph"])

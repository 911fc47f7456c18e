"""The measurements behind `test_scaling.py`. Each is meant to run in a fresh process."""

import contextlib
import ctypes
import gc
import itertools
import os
import re
import signal
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
from contenders import build, least_time, timed
from workloads import WORKLOADS

import graphc as gx


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(job):
    """How far the job raises resident memory, in bytes. Needs Linux."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    job()
    return _status("VmHWM") - before


def classifier(widths):
    net = gx.Composition()
    x = net.input("x", widths[0])
    for i, width in enumerate(widths[1:]):
        x = gx.sigmoid(net.add(f"fc{i}", gx.nn.Linear(x.shape[0], width))(x))
    net.node("y", x)
    return net


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def recurrent_step(lengths):
    """One learning step of an RNN over sequences of these lengths."""
    net = gx.Composition()
    cell = net.add("cell", gx.nn.RNNCell(32, 64))
    words = net.input("words", ("time", 32))
    net.node("last", gx.scan(lambda h, word: (cell(word, h), None), gx.zeros(64), words)[0])
    words = gx.Ragged(noise(sum(lengths), 32), np.cumsum([0, *lengths]))
    targets = noise(len(lengths), 64)
    return lambda: net.learn(words, targets, minibatch_size=1000, progress=False)


def recurrent_cost(lengths):
    """A warm call's seconds, and the bytes that a step takes."""
    recurrent_step([1])()  # whatever is paid once a process
    step = recurrent_step(lengths)
    return least_time(step), peak_growth(recurrent_step(lengths))


def compile_seconds(make, *arguments):
    classifier((2, 2)).run(noise(1, 2))
    job = make(*arguments)
    return timed(job)[0] - timed(job)[0]


def deep_step(layers):
    net, x = classifier([16] * (layers + 1)), noise(8, 16)
    return lambda: net.learn(x, x, minibatch_size=8, progress=False)


def written_out_sum(terms):
    net, data = gx.Composition(), noise(8, terms)
    x, w = net.input("x", terms), net.parameter("w", np.zeros(terms))
    net.node("y", sum(w[i] * x[i] for i in range(terms)))
    return lambda: net.learn(data, data[:, 0], minibatch_size=8, progress=False)


def xor_learning(epochs, **retain):
    net, work = classifier((2, 10, 1)), WORKLOADS["xor"]()
    x, y = work.inputs["x"], work.targets["y"]
    return lambda: net.learn(x, y, epochs=epochs, retain=retain, progress=False)


def retention_seconds():
    """With nothing, every loss and every output retained."""
    every = "optimization_step"
    choices = [{"losses": None}, {"losses": every}, {"losses": None, "outputs": every}]
    jobs = [xor_learning(10, **choice) for choice in choices]
    return np.min([[least_time(job, 3) for job in jobs] for _ in range(7)], axis=0)


def resident_after_learning(epochs):
    xor_learning(1, losses=None)()
    job = xor_learning(epochs, losses=None)
    before = _status("VmRSS")
    return before + peak_growth(job)


def step_memory(contender):
    """All that the voxels step takes, its data included, once the libraries are loaded."""
    build(contender, lambda: type(WORKLOADS["voxels"]())(count=2))()
    return peak_growth(lambda: build(contender, WORKLOADS["voxels"])())


def run_cost(examples):
    """Seconds, and private bytes beyond the outputs, of `run` on a memory-mapped file."""
    # Resident memory would count the file's own pages, so allocations are traced instead.

    net = classifier((784, 64, 10))
    with tempfile.TemporaryDirectory() as folder:
        data = np.lib.format.open_memmap(f"{folder}/x.npy", "w+", np.uint8, (examples, 784))
        data[:] = 1
        seconds = least_time(lambda: net.run(data, progress=False))
        fresh = classifier((784, 64, 10))
        tracemalloc.start()
        outputs = fresh.run(data, progress=False)["y"]
        return seconds, tracemalloc.get_traced_memory()[1] - outputs.nbytes


def learn_cost(examples):
    net, x, y = classifier((64, 64, 10)), noise(examples, 64), noise(examples, 10)

    def job():
        net.learn(x, y, minibatch_size=32, shuffle=True, progress=False)

    return least_time(job), x.nbytes + y.nbytes + peak_growth(job)


def decay_seconds(rate):
    net = gx.Composition()
    start, factor = net.input("start", 64), net.input("factor", ())
    net.node("h", gx.while_loop(lambda h: True, lambda h: factor * h, start, max_steps=20_000)[0])
    data = {"start": np.ones((8, 64), np.float32), "factor": np.full(8, rate, np.float32)}
    return least_time(lambda: net.run(data, progress=False))


def resident_after_models(counts):
    """Resident bytes after building, running and dropping each number of different models."""
    sizes = []
    for i in range(max(counts)):
        classifier((2 + i % 20, 2 + i // 20)).run(noise(4, 2 + i % 20))
        if i + 1 in counts:
            gc.collect()
            sizes.append(_status("VmRSS"))
    return sizes


def workload_seconds(make):
    return least_time(build("llvm", make), rounds=3)


def interrupt_seconds():
    """The longest wait for Ctrl-C: in many short steps, in long steps and in an endless loop."""
    wide, x = classifier((1024, 1024, 1024)), noise(4096, 1024)
    endless = gx.Composition()
    endless.node(
        "y", gx.while_loop(lambda h: h > 0, lambda h: h, endless.input("x", ()), max_steps=2**60)[0]
    )
    jobs = [
        xor_learning(10**6, losses=None),
        lambda: wide.learn(x, x, epochs=10**6, minibatch_size=256, progress=False),
        lambda: endless.run([1.0], progress=False),
    ]
    # A background job inherits an ignored SIGINT, and these jobs would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    waits = []
    for job, delay in itertools.product(jobs, (0.1, 3)):  # the first comes while it compiles
        due = time.perf_counter() + delay
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        with contextlib.suppress(KeyboardInterrupt):
            job()
        waits.append(time.perf_counter() - due)
    return max(waits)

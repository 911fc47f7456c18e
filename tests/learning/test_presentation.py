"""Progress bars, loss curves and `explain`."""

import sys

import matplotlib
import pytest

import graphc as gx
from graphc.driver import progress
from tests.models import close, data, mlp

X, Y = data(7)


def test_a_bar_shows_steps_loss_and_rate(capsys):
    mlp().learn(X, Y, epochs=2, progress=True, execution_mode="numpy")
    shown = capsys.readouterr().err
    assert "14/14" in shown and "loss=" in shown and "step/s" in shown
    mlp().run(X, progress=True, execution_mode="numpy")
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("wanted", "terminal", "wait", "shown"),
    [
        (None, True, 0, True),
        (None, False, 0, False),
        (None, True, 1e9, False),
        (False, True, 0, False),
    ],
)
def test_by_default_only_a_long_call_on_a_terminal_has_a_bar(
    capsys, monkeypatch, wanted, terminal, wait, shown
):
    monkeypatch.setattr(progress, "QUIET_SECONDS", wait)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    mlp().learn(X, Y, progress=wanted, execution_mode="numpy")
    assert bool(capsys.readouterr().err) == shown


def test_plot(tmp_path):
    matplotlib.use("agg")
    history = mlp().learn(X, Y, epochs=3, validation=data(3, 1), execution_mode="numpy")
    curves = {x.get_label(): x.get_ydata() for x in history.plot(tmp_path / "loss.png").lines}
    close(curves["within epochs"], history.losses)
    close(curves["training"], history.epoch_losses)
    close(curves["validation"], history.validation_losses)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_plot_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"graphc\[plot\]"):
        mlp().learn(X, Y, execution_mode="numpy").plot()


@pytest.mark.parametrize(
    ("stage", "mark"),
    [
        ("graph", "f64[4] = tanh"),
        ("batched", "gradient("),
        ("ir", "sqrt("),
        ("schedule", "tanh"),
        ("llvm", "define "),
        ("assembly", "ret"),
    ],
)
def test_explain(stage, mark):
    text = mlp().explain(stage, optimizer=gx.Adam(), minibatch_size=4)
    assert mark in text and text != mlp().explain(stage)
    assert text == mlp().explain(stage, optimizer=gx.Adam(), minibatch_size=4)


def test_explain_names_its_stages():
    with pytest.raises(gx.InputError, match="'assembly'"):
        mlp().explain("asm")

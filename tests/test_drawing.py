import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import graphc as gx

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot")


def model():
    net = gx.Composition()
    words = net.input("words", ("time", 3))
    shared = net.add("shared", gx.nn.Linear(3, 3))
    seen = net.state("seen", np.zeros(3))
    summary = net.node("summary", gx.mean(shared(words), axis=0))
    net.update(seen, lambda old, new: old + new, summary)
    net.node("answer", shared(summary + seen) * net.parameter("scale", 2.0, trainable=False))
    return net


def read(svg):
    """The lines of each box by its first one, and the arrows between those."""
    groups = {"node": {}, "edge": {}}
    for group in ElementTree.fromstring(svg).iterfind(".//{*}g/{*}g"):
        lines = [text.text for text in group.iterfind("{*}text")]
        groups[group.get("class")][group.find("{*}title").text] = lines
    boxes = groups["node"]
    arrows = {tuple(boxes[end][0] for end in title.split("->")) for title in groups["edge"]}
    return {lines[0]: lines[1:] for lines in boxes.values()}, arrows


@needs_dot
def test_the_picture_shows_what_reads_what(tmp_path):
    model().draw(tmp_path / "net.svg")
    boxes, arrows = read((tmp_path / "net.svg").read_text())
    assert boxes == {
        "words": ["f32[time, 3]"],
        "summary": ["f32[3]"],
        "answer": ["f32[3]"],
        "shared": ["weight [3, 3]", "bias [3]"],
        "seen": ["[3]"],
        "scale": ["[] fixed"],
    }
    assert arrows == {
        ("words", "summary"),
        ("shared", "summary"),
        ("summary", "seen"),
        *((source, "answer") for source in ("summary", "shared", "seen", "scale")),
    }


@needs_dot
def test_a_notebook_shows_it_and_no_file_is_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "answer" in read(model().draw()._repr_svg_())[0]
    assert not list(tmp_path.iterdir())


@needs_dot
@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.b.PDF", b"%PDF"), ("a.dot", b"strict digraph")]
)
def test_the_suffix_chooses_the_format(tmp_path, name, start):
    model().draw(str(tmp_path / name))
    assert [file.name for file in tmp_path.iterdir()] == [name]
    assert (tmp_path / name).read_bytes().startswith(start)


@needs_dot
def test_names_are_shown_as_they_are():
    names = [
        "<b>x</b>",
        'say "hi"',
        "a&amp;b",
        "out:0",
        "it's",
        r"\N\G",
        "end\\",
        "{a|b}",
        "節点",
        "node",
    ]
    net = gx.Composition()
    value = net.input("input:two\nlines\0", 1) * net.parameter("<.>", 1.0) * net.parameter(".", 1.0)
    for name in names:
        value = net.node(name, value + 1)
    boxes, arrows = read(net.draw()._repr_svg_())
    assert boxes.keys() == {*names, r"input:two\nlines\x00", "<.>", "."}
    assert len(arrows) == len(names) + 2


@needs_dot
def test_an_empty_composition_is_an_empty_picture():
    assert read(gx.Composition().draw()._repr_svg_()) == ({}, set())


@pytest.mark.parametrize("name", ["net", "net.picture"])
def test_an_unknown_format_is_refused(tmp_path, name):
    with pytest.raises(gx.InputError, match=r"\.svg"):
        model().draw(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(gx.BackendError, match=r"graphc\[plot\]"):
        model().draw()


def test_a_missing_program_says_what_to_install_and_spares_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (old := tmp_path / "net.svg").write_text("old")
    for path in (None, old):
        with pytest.raises(gx.BackendError, match="apt install graphviz"):
            model().draw(path)
    assert old.read_text() == "old"
    assert "answer" in model().draw(tmp_path / "net.dot").source

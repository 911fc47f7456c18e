"""The wheel, as a user gets it: built from a copy of the sources and used from somewhere else."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.snippets import README, ROOT, snippets


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder that the wheel is unpacked in."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    shutil.copytree(ROOT / "graphc", source / "graphc", ignore=shutil.ignore_patterns("*.pyc"))
    python("-m", "build", "--wheel", "--no-isolation", cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def test_the_wheel_holds_every_module_and_says_that_it_is_typed(installed):
    def modules(folder):
        return {path.relative_to(folder) for path in (folder / "graphc").rglob("*.py")}

    assert modules(installed) == modules(ROOT)
    assert (installed / "graphc" / "py.typed").is_file()
    assert list(installed.glob("*.dist-info/licenses/LICENSE"))


def test_the_version_is_the_packages(installed, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    code = "import graphc; print(graphc.__version__)"
    output = python("-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(installed)})
    assert output.strip() == project["version"]


def test_the_readmes_first_example_runs_from_the_wheel(installed, tmp_path):
    script = tmp_path / "first.py"
    script.write_text(f"{snippets(README)[0]}\nimport graphc\nprint(graphc.__file__)\n", "utf-8")
    output = python(script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(installed)})
    assert output.splitlines()[-1] == str(installed / "graphc" / "__init__.py")

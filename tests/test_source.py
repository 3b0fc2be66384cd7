"""Rules for the package's source: no import cycles, and no command-line flags in the library."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import grimp
import pytest

from tests.frozen import surface

ROOT = Path(__file__).parents[1]
CYCLES = {
    "none": "",
    "plain": "from zeropoint.nn import first",
    "function": "def f():\n    from zeropoint.nn import first",
    "typing": "import typing\nif typing.TYPE_CHECKING:\n    from zeropoint.nn import first",
}


@pytest.mark.parametrize("cycle", CYCLES)
def test_the_import_check_fails_on_a_planted_cycle(cycle, tmp_path):
    config = Path(shutil.copy(ROOT / "pyproject.toml", tmp_path)).read_text(encoding="utf-8")
    files = {"__init__.py": ""}
    for contract in tomllib.loads(config)["tool"]["importlinter"]["contracts"]:
        files |= {f"{folder}/__init__.py": "" for folder in contract.get("layers", [])}
    files["nn/__init__.py"] = "from zeropoint.nn import first, second"  # This is no cycle.
    files["nn/first.py"], files["nn/second.py"] = "from zeropoint.nn import second", CYCLES[cycle]
    for name, code in files.items():
        (path := tmp_path / "zeropoint" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code)
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    is_planted = cycle != "none"
    assert done.returncode == is_planted, done.stdout + done.stderr
    assert ("No cycles are allowed in zeropoint.nn" in done.stdout) == is_planted


def test_no_module_imports_from_a_package_that_imports_it():
    """`lint-imports` compares siblings, so it misses a cycle through an `__init__.py`."""
    graph = grimp.build_graph("zeropoint", cache_dir=None)
    cycles = [
        graph.find_shortest_chain(module, package)
        for package in graph.modules
        if graph.find_children(package)
        for module in graph.find_modules_directly_imported_by(package)
        if graph.chain_exists(module, package)
    ]
    assert len(graph.modules) > 100 and cycles == []


def flags_in(code):
    """The words like `--name` in the strings of some code, but for its docstrings."""
    nodes = list(ast.walk(ast.parse(code)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
    return {flag for x in texts if isinstance(x, str) for flag in re.findall(r"--\w[\w-]*", x)}


def test_the_library_leaves_the_spelling_of_options_to_checks_option():
    assert flags_in('"""--out"""\nraise Error(f"Lower --seq-len from {n}.")') == {"--seq-len"}
    ours = set(re.findall(r"(?m)^\$ .* (--[\w-]+)", "\n".join(surface.present())))
    assert "--seq-len" in ours  # Other programs' flags, such as git's, may be named.
    found = {
        str(path.relative_to(ROOT)): flags
        for path in (ROOT / "zeropoint").rglob("*.py")
        if path.parent.name != "cli" and (flags := flags_in(path.read_bytes()) & ours)
    }
    assert found == {}

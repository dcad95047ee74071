"""What a newcomer can rely on when searching the source."""

import ast
from collections import Counter

from tests.support.server import ROOT

MODULES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / "stagepipe").rglob("*.py")}
CLASSES = [(path, node) for path, tree in MODULES.items() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_no_two_classes_share_a_name():
    counts = Counter(node.name.lstrip("_") for _, node in CLASSES)
    assert len(counts) > 300 and [name for name, count in counts.items() if count > 1] == []


def test_every_module_and_class_says_what_it_is():
    assert [path for path, tree in MODULES.items() if not ast.get_docstring(tree)] == []
    assert [f"{path}:{node.name}" for path, node in CLASSES if not ast.get_docstring(node)] == []

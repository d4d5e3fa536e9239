"""No package reaches into another's private attributes, even in the files that ruff excuses."""

import ast
from collections import defaultdict

from tests.support.needs import ROOT


def test_a_private_attribute_is_used_only_by_a_package_that_defines_it():
    defined, used = defaultdict(set), defaultdict(set)
    for path in (ROOT / "aioqnn").rglob("*.py"):
        package = path.relative_to(ROOT / "aioqnn").parts[0]  # a top-level file stands alone
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                    defined[name].add(package)
                case ast.ClassDef(body=body):
                    for each in body:
                        for target in getattr(each, "targets", [getattr(each, "target", each)]):
                            defined[getattr(target, "id", getattr(target, "name", ""))].add(package)
                case ast.Attribute(ast.Name("self" | "cls" | "os" | "asyncio")):
                    pass
                case ast.Attribute(attr=name) if name.startswith("_") and name[1] != "_":
                    used[name].add(package)
    assert "profile" in used["_rows"]
    del used["_fields"], used["_replace"], used["_handle"]  # documented: NamedTuple's and ctypes'
    strays = {name: used[name] - defined[name] for name in used if defined[name]}
    assert {name: packages for name, packages in strays.items() if packages} == {}

"""docs/findings.md against the source: every code is on the page, and has a test."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CODE = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")


def documented():
    page = (ROOT / "docs/findings.md").read_text()
    return re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)


def codes_in(source):
    """The strings that reach anything named `code`: as an argument, a default or an assignment."""
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    makers = {"Finding"} | {f.name for f in functions if f.args.args[:1] and _first(f) == "code"}
    found = []
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(id=name), args=[first, *_]) if name in makers:
                found += _expanded(first, nodes)
            case ast.keyword(arg="code"):
                found.append(node.value)
            case ast.arguments():
                pairs = zip(reversed(node.args), reversed(node.defaults), strict=False)
                found += [default for argument, default in pairs if argument.arg == "code"]
            case _:
                found += _bound(node, "code")
    return {node.value for node in found if isinstance(node, ast.Constant)}


def _first(function):
    return function.args.args[0].arg


def _bound(node, name):
    """The expressions that an assignment, or a loop over a literal, gives to `name`."""
    match node:
        case ast.Assign(targets=[target]):
            values = [node.value]
        case ast.For(target=target, iter=ast.Tuple(elts=values)):
            pass
        case _:
            return []
    if isinstance(target, ast.Name):
        return values if target.id == name else []
    names = [getattr(element, "id", None) for element in getattr(target, "elts", ())]
    rows = (value.elts for value in values if isinstance(value, ast.Tuple))
    return [row[names.index(name)] for row in rows if name in names]


def _expanded(code, nodes):
    """A code such as f"{phase}-mismatch" stands for one code for each phase."""
    match code:
        case ast.JoinedStr(values=[ast.FormattedValue(value=ast.Name(id=name)), ast.Constant()]):
            starts = [start for node in nodes for start in _bound(node, name)]
            return [ast.Constant(start.value + code.values[1].value) for start in starts]
        case ast.IfExp():
            return [code.body, code.orelse]
        case ast.Constant() | ast.Name(id="code") | ast.Attribute(attr="code"):
            return [code]
    raise AssertionError(f"cannot tell which codes {ast.unparse(code)} stands for")


@pytest.fixture(scope="module")
def raised():
    files = [file for package in ("kvcalib", "cli") for file in (ROOT / package).rglob("*.py")]
    codes = {code for file in files for code in codes_in(file.read_text())}
    return {code for code in codes if isinstance(code, str) and CODE.fullmatch(code)}


def test_the_page_lists_each_code_of_the_source_once(raised):
    assert sorted(documented()) == sorted(raised)


def test_every_code_is_named_by_another_test(raised):
    files = (file for file in (ROOT / "tests").rglob("test_*.py") if file != Path(__file__))
    tests = "".join(file.read_text() for file in files)
    assert not sorted(code for code in raised if f'"{code}"' not in tests)

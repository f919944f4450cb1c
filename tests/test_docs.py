"""The manual's code runs, and its links lead somewhere."""

import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

import relit
from relit.backends import registry
from tests.support import ROOT, run_program

tomllib = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^( *)```{language}\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
    return [
        pytest.param(re.sub(rf"(?m)^{indent}", "", code), id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (indent, code) in enumerate(pattern.findall(page.read_text()))
    ]


def is_program(code):
    """A whole program that needs no cluster."""
    return ("__main__" in code or "from find_batch_size" in code) and not re.search(r"backend=|gpus=", code)


@pytest.mark.slow
@pytest.mark.parametrize("code", [block for block in blocks("python") if is_program(block.values[0])])
def test_a_whole_program_runs(code, tmp_path):
    (tmp_path / "find_batch_size.py").write_text((ROOT / "examples" / "find_batch_size.py").read_text())
    run_program(tmp_path, code)


@pytest.mark.parametrize("code", blocks("python"))
def test_python_compiles_and_uses_only_names_and_keywords_that_relit_has(code):
    tree = compile(code, "block", "exec", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("relit"):
            assert all(hasattr(importlib.import_module(node.module), each.name) for each in node.names)
        elif isinstance(node, ast.Call) and re.fullmatch(
            r"(relit|kt)(\.\w+)+", name := ast.unparse(node.func)
        ):
            called = eval(name, {"relit": relit, "kt": relit})
            inspect.signature(called).bind_partial(**{each.arg: None for each in node.keywords if each.arg})


@pytest.mark.parametrize("code", blocks("(?:sh|bash)"))
def test_shell_parses_and_names_files_that_exist(code):
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)
    for path in re.findall(r"(?<![\w/])(?:scripts|examples|benchmarks|tests|\.ci)/[\w./-]*\w", code):
        assert (ROOT / path).exists()


@pytest.mark.parametrize("code", blocks("toml"))
def test_toml_names_options_that_the_back_ends_have(code):
    settings = (tomllib.loads(code).get("tool") or {"relit": tomllib.loads(code)})["relit"]
    for name, options in settings.items():
        if isinstance(options, dict):
            known = inspect.signature(pkgutil.resolve_name(registry.BACKENDS[name])).parameters
            assert {option.replace("-", "_") for option in options} <= known.keys()


@pytest.mark.parametrize("module", ["relit", "relit.torch"])
def test_the_api_page_links_every_public_name(module):
    page = (ROOT / "docs" / "api.md").read_text()
    table = page.partition(f"| in `{module}` |")[2].partition("\n\n")[0]
    linked = re.findall(r"`(\w+)`", " ".join(re.findall(r"\[(.*?)\]\(", table)))
    assert sorted(linked) == sorted(importlib.import_module(module).__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_pages_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]

"""The manual's links lead somewhere, and its commands name flags and targets that exist."""

import argparse
import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

FENCED = re.compile(r"^ *```.*?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCED.sub("", page.read_text())


def code_lines(page):
    blocks = [block.replace("\\\n", " ") for block in FENCED.findall(page.read_text())]
    spans = [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", prose(page))]
    return [line.partition(" #")[0] for block in blocks + spans for line in block.splitlines()]


def links(page):
    return re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    manual = PAGES[0].read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in manual] == []


@each_page
def test_commands_have_the_flags_that_they_are_given(page):
    for line in code_lines(page):
        if found := re.search(r"(?:^|bin/|\$ |-- |=\w+ )trimaran ([a-z]+)(.*)", line):
            parser = argparse.ArgumentParser(formatter_class=lambda prog: argparse.HelpFormatter(prog, width=10**4))
            import_module(f"trimaran.cli.commands.{found[1]}").add_arguments(parser)
            known = re.findall(r"--[\w-]+", parser.format_help())
            assert set(re.findall(r" (--[\w-]+)", found[2])) <= set(known), line


@each_page
def test_make_targets_and_benchmarks_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in code_lines(page):
        assert set(re.findall(r"^make ([a-z][\w-]*)", line)) <= set(targets), line
        for name in re.findall(r"-m load_tests\.(\w+)", line):
            assert any((ROOT / "load_tests" / each).exists() for each in (f"{name}.py", f"{name}/__main__.py")), line


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_guides_to_the_code_name_files_and_methods_that_exist(name):
    source = ROOT / "services/trimaran"
    defined = set()
    for file in source.rglob("*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef):
                defined |= {node.name, *(f"{node.name}.{each.name}" for each in node.body if hasattr(each, "name"))}
    for span in code_lines(ROOT / name):
        if re.fullmatch(r"\w[\w/]*(/|\.py|\.proto)", span):
            assert any((folder / span).exists() for folder in (source, ROOT, ROOT / "tests")), span
        elif re.fullmatch(r"[A-Z][a-z]\w+(\.\w+)?", span):
            assert span in defined, span

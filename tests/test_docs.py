"""The docs have no broken links, and the files that they name exist."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inlines(page):
    return [child for token in parse(page) for child in token.children or ()]


def links(page):
    addresses = (token.attrs.get("href") or token.attrs.get("src") for token in inlines(page))
    return [address for address in addresses if address and ":" not in address]


def anchors(page):
    tokens = parse(page)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


def test_the_readme_lists_every_page():
    assert {ROOT / link for link in links(PAGES[0])} >= set(PAGES[1:])


def test_the_architecture_page_names_files_that_exist():
    files = [
        f"/{file.relative_to(ROOT)}" for top in ("src", "csrc", "tests", "scripts") for file in ROOT.glob(f"{top}/**/*")
    ]
    named = [token.content for token in inlines(ROOT / "docs/architecture.md") if token.type == "code_inline"]
    paths = [name for name in named if re.fullmatch(r"[\w/]+(\.py|/)", name)]
    assert len(paths) > 20
    assert [path for path in paths if not any(f"/{path}" in f"{file}/" for file in files)] == []

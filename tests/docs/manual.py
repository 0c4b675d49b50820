"""Reads the manual: its pages, their links and blocks, and the commands in those."""

import re
import shlex
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import tree_sitter
import tree_sitter_bash
from markdown_it import MarkdownIt
from mdit_py_plugins.anchors import anchors_plugin

ROOT = Path(__file__).parents[2]
SHELL = ("sh", "console")
ELSEWHERE = tomllib.loads(Path(__file__).with_name("elsewhere.toml").read_text())

_MARKDOWN = MarkdownIt().enable("table").use(anchors_plugin, max_level=6)
_BASH = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


@dataclass(frozen=True)
class Command:
    """One statement of a shell block. `calls` has the words of each program that it starts."""

    text: str
    calls: list[list[str]]

    def matches(self, entry):
        line = " ".join(self.text.replace("\\\n", " ").split())
        return any(fnmatchcase(line, pattern) for pattern in entry["like"])

    @property
    def elsewhere(self):
        return any(map(self.matches, ELSEWHERE["commands"]))


@dataclass(frozen=True)
class Block:
    """`file` is the name to save it under, where the text before it ends with one and a colon."""

    language: str
    content: str
    section: str
    file: str | None

    @property
    def commands(self):
        if self.file or self.language not in SHELL:
            return []
        if self.language == "console":
            typed = [line[2:] for line in self.content.splitlines() if line.startswith("$ ")]
            return commands_in("\n".join(typed))
        return commands_in(self.content)


class Page:
    def __init__(self, path):
        self.path = path
        self.name = str(path.relative_to(ROOT))
        self._tokens = _MARKDOWN.parse(path.read_text())
        self._spans = [span for token in self._tokens for span in token.children or ()]

    def __repr__(self):
        return self.name

    @property
    def anchors(self):
        return {token.attrs["id"] for token in self._tokens if token.type == "heading_open"}

    @property
    def links(self):
        keys = {"link_open": "href", "image": "src"}
        return [span.attrs[keys[span.type]] for span in self._spans if span.type in keys]

    @property
    def inline_code(self):
        return [span.content for span in self._spans if span.type == "code_inline"]

    @property
    def blocks(self):
        found, section, before = [], "", ""
        for token in self._tokens:
            if token.type == "heading_open":
                section = token.attrs["id"]
            elif token.type == "inline":
                before = token.content
            elif token.type in ("fence", "code_block"):
                named = re.search(r"`([\w/-]+\.\w+)`:$", before)
                found.append(Block(token.info.strip(), token.content, section, named and named[1]))
                before = ""
        return found

    def in_a_tutorial(self, block):
        """Say whether another test follows this block's section as printed."""
        return f"{self.name}#{block.section}" in ELSEWHERE["tutorials"]


def commands_in(script):
    tree = _BASH.parse(script.encode()).root_node
    assert not tree.has_error, f"no shell script: {script}"
    return [
        Command(node.text.decode(), list(_calls(node)))
        for node in tree.named_children
        if node.type != "comment"
    ]


def _calls(node):
    if node.type == "command":
        words = [node.child_by_field_name("name"), *node.children_by_field_name("argument")]
        yield [" ".join(shlex.split(word.text.decode())) for word in words]
    for child in node.named_children:
        yield from _calls(child)


PAGES = [
    Page(path)
    for pattern in ("README.md", "docs/*.md", "profiles/*/*.md", "scenarios/**/*.md")
    for path in sorted(ROOT.glob(pattern))
]

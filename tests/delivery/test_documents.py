"""The examples in the README and under docs/ run as they are written."""

import json
import re
import sys

import pytest
from commands import ROOT, output_of

from servers import run_tensord

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return list(re.finditer(rf"^```{language}\n(.*?)^```$", page.read_text(), re.M | re.S))


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


def aimed_at(server, code):
    return code.replace("localhost:7470", server.address)


def script_of(page):
    """The page's Python, with each line at its own number so that tracebacks fit the page."""
    script = ""
    for block in blocks(page, "python"):
        script += "\n" * (block.string.count("\n", 0, block.start(1)) - script.count("\n"))
        script += block[1]
    return script


def json_values(text):
    decoder, values = json.JSONDecoder(), []
    while text := text.strip():
        value, end = decoder.raw_decode(text)
        values.append(value)
        text = text[end:]
    return values


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_of_a_page_runs_from_top_to_bottom(page, server, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(aimed_at(server, script_of(page)))
    output_of(sys.executable, script, cwd=tmp_path, TENSORD_ADDRESS=server.address)


@pytest.mark.grpcurl
@pytest.mark.parametrize("name", ["README.md", "docs/wire.md"])
def test_a_grpcurl_session_prints_what_the_page_shows(name, server):
    transcript = "".join(block[1] for block in blocks(ROOT / name, "console"))
    # A command goes on for as long as its lines are indented. Its output follows.
    steps = re.findall(r"^\$ (.*\n(?: .*\n)*)((?:[^$].*\n)*)", transcript, re.M)
    assert len(steps) == transcript.count("grpcurl") > 0
    for command, shown in steps:
        printed = output_of("bash", "-c", aimed_at(server, command))
        # A session's id is random, and the page shortens it.
        printed = re.sub(r'"[0-9a-f]{24}"', '"..."', printed)
        assert json_values(printed) == json_values(shown), command


def test_links_between_pages_lead_somewhere():
    broken = [
        f"{page.name}: {target}"
        for page in PAGES
        for target in re.findall(r"\]\(([\w./-]+\.md)[)#]", page.read_text())
        if not (page.parent / target).exists()
    ]
    assert broken == []


def test_the_server_page_lists_every_option():
    help_ = run_tensord("serve", "--help", COLUMNS="200", TERM="dumb").stdout
    options = set(re.findall(r"--[a-z][a-z-]+", help_)) - {"--help"}
    listed = re.findall(r"^\| `(--[a-z-]+)", (ROOT / "docs/server.md").read_text(), re.M)
    assert set(listed) == options

"""The examples in the manual run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMED_BLOCK = re.compile(r"```\w+\n(?:#|//) (\w+\.\w+)\n(.*?)```", re.DOTALL)
COMMAND = re.compile(r"```console\n\$ (.*)")


@pytest.mark.parametrize("page", [page for page in PAGES if COMMAND.search(page.read_text())], ids=lambda p: p.name)
def test_a_pages_files_and_commands_work(page, tmp_path):
    text = page.read_text()
    if "import triton" in text:
        pytest.importorskip("torch"), pytest.importorskip("triton")
    for name, contents in NAMED_BLOCK.findall(text):
        (tmp_path / name).write_text(contents)

    for line in COMMAND.findall(text):
        program, *arguments = shlex.split(line)
        command = [sys.executable, *([] if program == "python" else ["-m", program]), *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).replace(" ", "-").lower()
        for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"

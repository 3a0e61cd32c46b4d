"""The manual's pages and their fenced code blocks. docs/architecture.md lists the directives."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE_PATTERN = re.compile(
    r"^(?: *<!-- (?P<directive>not run|file|prints)(?:: (?P<directive_argument>[^\n]+?))? -->\n+)?"
    r" *```(?P<language>\w*)[^\n]*\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class CodeBlock:
    page: Path
    line: int
    language: str
    text: str
    directive: str | None
    directive_argument: str | None

    def compile_code(self):
        """Return the compiled block, padded so that tracebacks show the page's line numbers."""
        return compile("\n" * self.line + self.text, str(self.page), "exec")

    def parse_commands(self):
        """Return the argument list of each `pyrojlcm` command in the block."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in ("sh", "bash", "shell") else []
        return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("pyrojlcm ")]


def parse_blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        CodeBlock(
            page,
            text.count("\n", 0, match.start("text")),
            match["language"],
            textwrap.dedent(match["text"]),
            match["directive"],
            match["directive_argument"],
        )
        for match in FENCE_PATTERN.finditer(text)
    ]

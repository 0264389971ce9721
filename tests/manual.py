"""Runs the snippets of a page of the manual as a reader would: in order, in one empty folder."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
import tomllib
import types
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from nas_surrogate.cli.main import main

ROOT = Path(__file__).parents[1]
SHELLS = ("sh", "shell", "bash")
# What works on a clone or on the environment, and so cannot run inside a test.
_TOOLS = ("git", "pytest", "pre-commit", "conda", "micromamba", "cd", "source")


class Snippet(NamedTuple):
    language: str
    text: str
    line: int


class Reading(NamedTuple):
    names: dict  # The variables that the Python snippets left.
    output: str  # All that was printed.


def snippets(page):
    """A page's code blocks. An indented one is shell."""
    tokens = MarkdownIt().parse((ROOT / page).read_text(encoding="utf-8"))
    return [
        Snippet(token.info.strip() if token.type == "fence" else "sh", token.content, token.map[0])
        for token in tokens
        if token.type in ("fence", "code_block")
    ]


def run_page(page, folder, *, names=None, files=None, checks=None, before=None, shorten=None):
    """Run every Python and shell snippet of a page, such as ``"docs/optuna.md"``.

    Commands that install, or that run a benchmark, are only checked against the repository.

    Args:
        page: Its path in the repository, as a literal: test_coverage.py looks for it.
        folder: The working directory, from which modules can also be imported.
        names: Variables that the reader supplies. The Python snippets share them.
        files: Name to text, for files that the reader supplies.
        checks: A block's language, such as ``"yaml"``, to a function of its text; or a program,
            such as ``"nnictl"``, to a function of the command's words, called in its place.
        before: A piece of a snippet to a function of the variables, called just before it runs.
        shorten: A piece of a snippet to what replaces it, where the real size is too slow.
    """
    checks, before, shorten = checks or {}, dict(before or {}), shorten or {}
    found = snippets(page)
    for piece in (*before, *shorten):
        assert any(piece in snippet.text for snippet in found), f"{page} has no {piece!r}"
    for name, text in (files or {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    with _inside(folder) as script, contextlib.redirect_stdout(io.StringIO()) as output:
        variables = vars(script)
        variables.update(names or {})
        for language, text, line in found:
            for piece in [piece for piece in before if piece in text]:
                before.pop(piece)(variables)
            for piece, quicker in shorten.items():
                text = text.replace(piece, quicker)
            if language in checks:
                checks[language](text)
            elif language == "python":
                # The padding makes a traceback show the page's own line.
                exec(compile("\n" * (line + 1) + text, ROOT / page, "exec"), variables)
            elif language in SHELLS:
                for command in text.replace("\\\n", " ").splitlines():
                    for part in command.split(" && "):
                        _run_command(part, checks)
    return Reading(variables, output.getvalue())


@contextlib.contextmanager
def _inside(folder):
    """The reader's script, as a module in their folder. Their modules are forgotten afterwards."""
    script = sys.modules["readers_script"] = types.ModuleType("readers_script")
    script.__file__ = str(folder / "readers_script.py")
    known = set(sys.modules) - {script.__name__}
    sys.path.insert(0, str(folder))
    try:
        with contextlib.chdir(folder):
            yield script
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - known:
            if str(getattr(sys.modules[name], "__file__", None)).startswith(str(folder)):
                del sys.modules[name]


def _run_command(command, checks):
    words = shlex.split(command, comments=True)
    plain = not {"|", ">", ">>", "<"} & set(words)
    while words and re.match(r"[A-Z_]+=|unshare$|-r?n$", words[0]):
        words, plain = words[1:], False
    if not words:
        return
    program = Path(words[0]).name
    if program in checks:
        checks[program](words)
    elif program == "nas-surrogate" and plain:
        assert main(words[1:]) == 0, command
    elif not _check_without_running(program, words[1:]):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        bash = ["bash", "-o", "pipefail", "-c", command]
        done = subprocess.run(
            bash, env={**os.environ, "PATH": path}, stdout=subprocess.PIPE, text=True, check=True
        )
        print(done.stdout, end="")


def _check_without_running(program, arguments):
    """Whether this command cannot run here. If so, what it names must exist."""
    text = " ".join(arguments)
    if program == "python" and text.startswith("-m benchmarks."):
        source = (ROOT / f"{arguments[1].replace('.', '/')}.py").read_text(encoding="utf-8")
        for flag in re.findall(r"--[\w-]+", text):
            assert f'"{flag}"' in source, f"{arguments[1]} has no {flag}"
    elif program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        for extras in re.findall(r"(?:\.|nas-surrogate)\[(.*?)\]", text):
            assert set(extras.split(",")) <= set(project["optional-dependencies"]), text
    elif program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, capture_output=True, check=True)
    else:
        return program in _TOOLS or text.startswith("-m venv")
    return True

"""The examples in the documentation run, and what it points to exists."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from blockscale._native import BUILD, CMAKE_PREFIX_PATH

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CPP_PAGE = ROOT / "docs/cpp.md"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
INCLUDE = re.compile(r"^#include .*", re.MULTILINE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page, language):
    """Each with the number of its first line."""
    text = page.read_text()
    return [(text.count("\n", 0, m.start(2)) + 1, m[2]) for m in BLOCK.finditer(text) if m[1] == language]


def prose(page):
    return BLOCK.sub("", page.read_text())


@each([page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for line, code in blocks(page, "python"):
        exec(compile("\n" * (line - 1) + code, page, "exec"), {})


def test_cpp_examples_run(tmp_path):
    """They are one function. The C++ page starts it, and each other page continues from there in a scope of its own."""

    def statements(page):
        return "".join(f'#line {line} "{page}"\n{code}' for line, code in blocks(page, "cpp"))

    others = "".join(f"{{\n{statements(page)}}}\n" for page in PAGES if page != CPP_PAGE)
    body = f"{statements(CPP_PAGE)}const View residual = out;\n{others}"
    source, program, lib = tmp_path / "examples.cpp", tmp_path / "examples", Path(CMAKE_PREFIX_PATH, "lib")
    source.write_text("\n".join([*INCLUDE.findall(body), "int main() {", INCLUDE.sub("", body), "}"]))
    flags = ["-std=c++20", f"-I{ROOT / 'include'}", f"-L{lib}", f"-Wl,-rpath,{lib}"]
    if "vendor: cublaslt" in BUILD.kernels:
        flags.append("-DBLOCKSCALE_CUBLASLT")
    subprocess.run([os.environ.get("CXX", "c++"), source, *flags, "-lblockscale", "-o", program], check=True)
    printed = subprocess.run([program], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert f"// {printed}\n" in CPP_PAGE.read_text()


@each(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path


@each([ROOT / "docs/architecture.md", ROOT / "docs/extending.md"])
def test_the_source_files_that_a_page_names_exist(page):
    folders = ("benchmarks", "cmake", "include", "python", "src", "tests")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    names = re.findall(r"`([\w/]+\.(?:h|cpp|cu|cuh|py|cmake))`", prose(page))
    assert names
    assert [name for name in names if not any(path.match(name) for path in files)] == []

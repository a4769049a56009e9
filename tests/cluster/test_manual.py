"""What is made from the table of options, and the example jobs."""

import re
import subprocess

import pytest

from support.errors import error_line
from support.program import ROOT, program_path


@pytest.fixture
def manual():
    return program_path().parent / "manual"


def test_the_option_reference_is_that_of_the_table(manual):
    remedy = "run: cmake --build build --target option-reference"
    assert (ROOT / "docs/reference/options.md").read_text() == (
        manual / "options.md"
    ).read_text(), remedy


def complete(manual, *words):
    """What bash offers for the last word."""
    script = """
        source "$0"; COMP_WORDS=(nibble "$@"); COMP_CWORD=$#
        _nibble nibble "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"
    """
    command = ["bash", "-c", script, manual / "nibble.bash", *words]
    return subprocess.check_output(command, text=True).split()


def test_bash_completes_commands_flags_and_choices(manual):
    assert complete(manual, "se") == ["server", "selftest"]
    assert complete(manual, "server", "--li") == ["--listen", "--linger"]
    assert complete(manual, "worker", "--li") == []
    assert complete(manual, "worker", "--device", "c") == ["cpu", "cuda"]
    assert complete(manual, "worker", "--device", "=", "cu") == ["cuda"]


def test_the_man_page_and_the_completions_have_each_flag_of_the_help(nibble, manual):
    man_page = (manual / "nibble.1").read_text().replace("\\-", "-")
    zsh = (manual / "nibble.zsh").read_text()
    for command in complete(manual, "")[2:]:
        flags = set(re.findall(r"^  (--[\w-]+)", nibble.run(command, "--help").stdout, re.M))
        in_zsh = re.search(rf"^{command}\)$(.*?);;", zsh, re.MULTILINE | re.DOTALL)[1]

        assert set(complete(manual, command, "--")) == flags | {"--help"}
        assert set(re.findall(r"'\*?(--[\w-]+)=?\[", in_zsh)) == flags | {"--help"}
        assert flags <= set(re.findall(r"--[\w-]+", man_page))


@pytest.mark.parametrize("size", ["1b", "8b", "70b", "pool"])
def test_an_example_job_lacks_only_its_model(nibble, size, tmp_path):
    job = {"config": ROOT / f"deploy/jobs/{size}.yaml", "output": tmp_path / "out"}

    result = nibble.run("server", status=1, listen="127.0.0.1:0", **job)

    assert "unset HF_HUB_OFFLINE" in error_line(result)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_of_the_manual_leads_somewhere_and_every_page_is_in_its_index():
    index = ROOT / "docs/README.md"
    pages = set((ROOT / "docs").rglob("*.md"))
    broken, listed = [], {index}
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *pages]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
            if page == index:
                listed.add(target)

    assert broken == []
    assert pages - listed == set()

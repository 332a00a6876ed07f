"""The examples of the manual and of the docstrings, and that each public name has a docstring."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import ebbpool

ROOT = Path(__file__).parents[2]
PROGRAMS = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


def public_items():
    for name in ebbpool.__all__:
        item = getattr(ebbpool, name)
        yield name, item
        if inspect.isclass(item) and not issubclass(item, Exception):
            members = inspect.getmembers(item)
            yield from ((f"{name}.{key}", member) for key, member in members if key[0] != "_")


DOCSTRINGS = {name: item.__doc__ or "" for name, item in public_items()}


@pytest.mark.parametrize("page", PROGRAMS)
def test_the_programs_of_a_page_run_one_after_another(page, python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python(PROGRAMS[page])


@pytest.mark.parametrize("name", [name for name, text in DOCSTRINGS.items() if ">>>" in text])
def test_a_docstring_shows_what_happens(name):
    test = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], {"ebbpool": ebbpool}, name, "", 0)
    assert doctest.DocTestRunner().run(test).failed == 0


def test_every_public_name_is_documented():
    assert [name for name, text in DOCSTRINGS.items() if not text] == []


def test_no_public_class_names_a_private_module():
    classes = [item for _, item in public_items() if inspect.isclass(item)]
    assert {item.__module__ for item in classes} == {"ebbpool"}

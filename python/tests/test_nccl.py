"""The default that `install` gives NCCL."""

import pytest

SHOW = "import os, ebbpool; ebbpool.install(); print(os.environ.get('NCCL_GRAPH_REGISTER'))"


@pytest.fixture
def conf(tmp_path, monkeypatch):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER", raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    return tmp_path / "nccl.conf"


def test_graph_registration_is_turned_off(python, conf):
    assert python(SHOW) == "0\n"
    conf.write_text("NCCL_DEBUG=WARN\n#NCCL_GRAPH_REGISTER=1\n")
    assert python(SHOW) == "0\n"


def test_a_choice_in_the_variable_stays(python, conf):
    assert python(SHOW, NCCL_GRAPH_REGISTER="1") == "1\n"


def test_a_choice_in_nccls_file_stays(python, conf):
    conf.write_text("NCCL_DEBUG=WARN\nNCCL_GRAPH_REGISTER=1\n")
    assert python(SHOW) == "None\n"

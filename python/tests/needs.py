"""Skips a test that the machine cannot run, or fails it under EBBPOOL_TEST_GPU=required."""

import os

import pytest

import ebbpool


def missing(reason):
    (pytest.fail if os.environ.get("EBBPOOL_TEST_GPU") == "required" else pytest.skip)(reason)


def need_cuda():
    if ebbpool.Pool(backend="auto").backend != "cuda":
        missing("there is no GPU")

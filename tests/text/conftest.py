"""Fixtures of the text tests."""

import shutil

import pytest


@pytest.fixture
def copy_of(llm_folder, tmp_path):
    return lambda family: shutil.copytree(llm_folder(family), tmp_path / family)

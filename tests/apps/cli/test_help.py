"""`--help` is written by us and parsing is tyro's, so tyro's own list of flags is the oracle."""

import re
import shlex

import pytest

from omni_pipelines.apps.cli import COMMANDS, main, parse
from omni_pipelines.apps.cli.flags import flags_of
from omni_pipelines.apps.cli.help import grouped_flags
from tests.release import interface

each_command = pytest.mark.parametrize("name", COMMANDS)


def printed(capsys, *words):
    assert main(words) == 0
    return capsys.readouterr().out


@each_command
def test_the_help_lists_the_flags_and_choices_that_the_parser_takes(name, capsys):
    parsed = interface.flags_of(name)
    listed = {}
    for usage in re.findall(r"^  (-.*?)(?:  |$)", printed(capsys, name, "--help"), re.M):
        choices = re.findall(r"\{(.*)\}", usage)
        listed |= dict.fromkeys(re.findall(r"(?<!\S)-[\w-]+", usage), choices[0].split(",") if choices else [])
    assert listed == {flag: parsed[flag] for flag in listed}
    negations = {flag.replace("--", "--no-") for flag in listed}  # of switches that are off anyway
    assert parsed.keys() - listed.keys() - negations == {"-h", "--help"}


@each_command
def test_every_flag_has_a_sentence_and_a_group(name):
    assert "Other flags" not in grouped_flags(COMMANDS[name])
    for flag in flags_of(COMMANDS[name]):
        description = re.split("Default: |On by default|May be repeated|Required", flag.help)[0].strip()
        assert description.endswith("."), flag.usage


@each_command
def test_the_help_fits_the_terminal_and_ends_with_examples_that_parse(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text, examples = printed(capsys, name, "-h").split("\nExamples:\n")
    assert all(len(line) <= 80 for line in text.splitlines() if "{" not in line)
    assert examples.splitlines()
    for example in examples.splitlines():
        program, *words = shlex.split(example)
        assert program == "omni" and isinstance(parse(words), COMMANDS[name])


@pytest.mark.parametrize("words", [(), ("-h",), ("--help",)])
def test_the_overview_lists_every_command(words, capsys):
    assert re.findall(r"^  ([\w-]+)  ", printed(capsys, *words), re.M) == list(COMMANDS)


def test_the_version(capsys):
    assert re.fullmatch(r"omni-pipelines \d+\.\d+\.\d+\n", printed(capsys, "--version"))


def test_help_wins_over_other_flags_but_not_after_two_dashes(capsys):
    assert printed(capsys, "generate", "a cube", "--steps", "x", "--help").startswith("Usage: omni generate")
    assert main(["reject", "--", "--help"]) == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("chat hello -m mini-text --top-p 2", "--top-p should be"),
        ("check mini --steps 0", "--steps should be"),
        ("demo --max-pixels 0", "--max-pixels should be"),
        ("demo -m no/model --cache typo", "--cache should be"),
        ("serve -m no/model --cache typo", "--cache should be"),
        ("generate cube -m no/model --lora a=1 --lora a=2", "twice"),
        ("chat '' -m no/model", "no message"),
    ],
)
def test_errors_name_flags_and_come_before_the_model_is_fetched(command, message, capsys, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(shlex.split(command)) == 1
    assert message in capsys.readouterr().err

"""Refusals, from Python and on the command line."""

import pytest

from fsl_wfrm import InputError, evaluate
from fsl_wfrm.errors import MAX_NUMBER
from tests.dg.helpers import flags, write_domains


def test_python_gets_the_command_lines_message(cli, toy_store, tmp_path):
    printed = cli("evaluate", toy_store, "--out", tmp_path, "--max-memory", "lots").err
    assert printed == 'Error: --max-memory must be a size such as 4GB or 3500MB, not "lots".\n'
    with pytest.raises(InputError) as caught:
        evaluate(toy_store, max_memory="lots")
    assert printed == f"Error: {caught.value}\n"


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        *(("evaluate", flag, 10**12) for flag in ("--episodes", "--steps", "--way", "--shot")),
        *(("metatrain", flag, 10**12) for flag in ("--episodes", "--validation-episodes")),
        *(("dg", flag, 10**12) for flag in ("--seeds", "--search", "--steps", "--epochs")),
        ("dg", "--batch-size", 10**12),
        ("fit", "--steps", 10**12),
        *((command, "--lr", 1e39) for command in ("evaluate", "metatrain", "fit", "dg")),
        *((command, "--rho", 1e39) for command in ("evaluate", "fit", "dg")),
        ("dg", "--weight-decay", 1e39),
    ],
)
def test_absurd_numbers_are_refused_before_anything_is_written(
    command, flag, value, cli, toy_store, toy_images, tiny_backbone, tmp_path
):
    arguments = [toy_images, "--method", "wfrm"] if command == "fit" else [toy_store]
    arguments += ["--backbone", tiny_backbone, "--image-size", 32]
    if command == "dg":
        arguments = [write_domains(tmp_path / "data"), *flags(perturbation="wfrm")]
        arguments.remove("--steps=6")
    outcome = cli(command, *arguments, "--out", tmp_path / "out", flag, value)
    outcome.assert_refused(flag.removeprefix("--"), "must be at most")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_the_largest_rate_diverges_without_overflowing_the_optimiser(optimiser, cli, tmp_path):
    given = flags(lr=MAX_NUMBER, weight_decay=MAX_NUMBER, optimiser=optimiser, target="a")
    outcome = cli("dg", write_domains(tmp_path / "data"), *given, "--out", tmp_path / "out")
    outcome.assert_refused("not finite")

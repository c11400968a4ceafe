"""The `nnvq` command. Torch is imported only once the arguments and the config are sound."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from nnvq_torch import __version__
from nnvq_torch.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command; returns its exit status."""
    try:
        options = _parser().parse_args(arguments)
        options.run(options)
    except (InputError, OSError, MemoryError) as error:
        _say(f"nnvq: error: {' '.join(str(error).split()) or 'out of memory'}")
        return 2
    except KeyboardInterrupt:
        _say("nnvq: interrupted; a training run resumes if you give the same command again")
        return 130
    return 0


def _train(options: argparse.Namespace) -> None:
    from nnvq_torch.experiment.config import load_config

    config = load_config(options.config, options.overrides)

    from nnvq_torch.experiment.report import as_table
    from nnvq_torch.experiment.train import train

    if metrics := train(config, _say):
        print(as_table(metrics))
        _say(f"the run is in {config.out}")


def _evaluate(options: argparse.Namespace) -> None:
    from nnvq_torch.experiment.evaluate import evaluate
    from nnvq_torch.experiment.report import as_table

    choices = {
        name: getattr(options, name) for name in ("data", "train", "plots", "device", "beam")
    }
    metrics = evaluate(options.target, _say, **choices)
    print(json.dumps(metrics, indent=2) if options.json else as_table(metrics))


def _say(message: str) -> None:
    print(message, file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nnvq", description="Train and evaluate vector quantizers.")
    parser.add_argument("--version", action="version", version=f"nnvq_torch {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train from a config, or resume an unfinished run")
    train.set_defaults(run=_train)
    train.add_argument("config", help="a YAML file, or a built-in config such as gauss_markov")
    train.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as data.train=FOLDER"
    )

    evaluate = commands.add_parser("evaluate", help="test a model beside the LBG baseline")
    evaluate.set_defaults(run=_evaluate)
    evaluate.add_argument("target", type=Path, help="a run's folder, or a model file")
    evaluate.add_argument("--data", type=Path, help="test data (default: the run's own)")
    evaluate.add_argument("--json", action="store_true", help="print JSON instead of a table")
    evaluate.add_argument(
        "--beam", type=int, help="paths kept in the search (default: the model's)"
    )
    evaluate.add_argument("--train", type=Path, help="data to fit the baseline on")
    evaluate.add_argument("--plots", type=Path, help="folder for the plots")
    evaluate.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    return parser

"""The `nnvq` command. Torch is imported only once the arguments and the config are sound."""

import argparse
import importlib
import io
import json
import os
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from nnvq_torch import __version__
from nnvq_torch.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command; returns its exit status."""
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        # Idle threads spin for milliseconds by default, which stalls a busy machine.
        os.environ.setdefault("GOMP_SPINCOUNT", "1500")
        os.environ.setdefault("KMP_BLOCKTIME", "0")
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so as to clean up
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a file's name need not be text in any encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        options = _parse(arguments)
        for name in options.imports:
            _import(name)
        options.run(options)
    except (InputError, OSError, MemoryError) as error:
        _say(f"nnvq: error: {' '.join(str(error).split()) or 'out of memory'}")
        return 2
    except KeyboardInterrupt:
        _say("nnvq: interrupted; training resumes, and other work restarts, if you run it again")
        return 130
    finally:
        signal.signal(signal.SIGTERM, handler)
    return 0


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """`key=value` arguments may stand anywhere, which argparse alone does not allow."""
    parser = _parser()
    options, others = parser.parse_known_args(arguments)
    if others and (not hasattr(options, "overrides") or any(o.startswith("-") for o in others)):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.overrides = [*getattr(options, "overrides", []), *others]
    return options


def _import(name: str) -> None:
    """Run a user's module or file, which registers its classes."""
    try:
        if name.endswith(".py"):
            runpy.run_path(name)
        else:
            importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"--import {name}: {error}") from None


def _file_options(overrides: list[str]) -> dict[str, Any]:
    if not overrides:
        return {}
    if "=" not in overrides[0]:
        raise InputError(
            f"{overrides[0]} is one path too many: for several files, name their folder"
        )

    from nnvq_torch.experiment.config import file_options

    return file_options(overrides)


def _train(options: argparse.Namespace) -> None:
    from nnvq_torch.experiment.config import load_config

    config = load_config(options.config, options.overrides)

    from nnvq_torch.experiment.report import as_table
    from nnvq_torch.experiment.train import train

    if metrics := train(config, _say):
        print(as_table(metrics))
        _say(f"the run is in {config.out}")


def _evaluate(options: argparse.Namespace) -> None:
    keys = [word for word in options.overrides if "=" in word and not Path(word).exists()]
    targets = dict.fromkeys([options.target, *(w for w in options.overrides if w not in keys)])
    reading = _file_options(keys)

    from nnvq_torch.experiment.evaluate import evaluate
    from nnvq_torch.experiment.report import as_comparison, as_table
    from nnvq_torch.model_file import find_model

    names = "data", "train", "plots", "device", "beam", "stages"
    choices = {name: getattr(options, name) for name in names} | reading
    if len(targets) == 1:
        metrics = evaluate(options.target, _say, **choices)
        print(json.dumps(metrics, indent=2) if options.json else as_table(metrics))
        return
    for target in targets:  # a wrong name is refused before any work
        find_model(target)
    results = {}
    for number, target in enumerate(targets, 1):
        plots = options.plots and options.plots / f"{number}-{Path(target).stem}"
        results[target] = evaluate(target, _say, **choices | {"plots": plots})
    print(json.dumps(results, indent=2) if options.json else as_comparison(results))


def _compress(options: argparse.Namespace) -> None:
    reading = _file_options(options.overrides)

    from nnvq_torch._utils.devices import choose_device
    from nnvq_torch.compression.files import compress_file
    from nnvq_torch.model_file import load

    model, saving = load(options.model) if options.model else None, 0.0
    if model:
        # Taking the files for float32 is close enough to choose a device by.
        files = options.source.rglob("*") if options.source.is_dir() else [options.source]
        size = sum(map(os.path.getsize, filter(os.path.isfile, files)))
        saving = model.gpu_saving_to_encode(size // (4 * model.dim))
    device = choose_device(options.device, saving)
    names = "snr", "max_error", "bits", "beam", "allow_poor"
    choices = {name: getattr(options, name) for name in names} | reading | {"device": device}
    _convert(compress_file, "compressing", model and model.to(device), options, **choices)


def _decompress(options: argparse.Namespace) -> None:
    from nnvq_torch._utils.devices import choose_device
    from nnvq_torch.compression.files import decompress_file
    from nnvq_torch.model_file import load

    model = options.model and load(options.model)
    device = choose_device(options.device, 0)  # writing the file takes longer than decoding it
    choices = {"start": options.start, "stop": options.stop, "device": device}
    _convert(decompress_file, "decompressing", model and model.to(device), options, **choices)


def _convert(
    function: Callable[..., Any],
    label: str,
    model: Any,
    options: argparse.Namespace,
    **choices: Any,
) -> None:
    from tqdm import tqdm

    form = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(desc=label, total=1, bar_format=form, delay=1, miniters=0) as bar:
        choices |= {"force": options.force, "progress": lambda done: bar.update(done - bar.n)}
        report = function(model, options.source, options.target, **choices)
    for note in report.notes:
        _say(note)
    print(report)


def _info(options: argparse.Namespace) -> None:
    from nnvq_torch.info import as_lines, describe

    facts = describe(options.file)
    print(json.dumps(facts, indent=2) if options.json else as_lines(facts))


def _existing(name: str) -> Path:
    if not Path(name).exists():
        raise argparse.ArgumentTypeError(f"{name}: no such file or folder")
    return Path(name)


def _say(message: str) -> None:
    print(message, file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nnvq", description="Train vector quantizers, and compress with them.")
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
    evaluate.add_argument(
        "target", help="a run's folder, a model file or a speech model's name; or several"
    )
    evaluate.add_argument("--stages", type=int, help="code with only the first N stages")
    evaluate.add_argument("--data", type=Path, help="test data (default: the run's own)")
    evaluate.add_argument("--json", action="store_true", help="print JSON instead of a table")
    evaluate.add_argument("--train", type=Path, help="data to fit the baseline on")
    evaluate.add_argument("--plots", type=Path, help="folder for the plots")

    compress = commands.add_parser(
        "compress", help="compress an array, table or audio file, or a folder"
    )
    compress.set_defaults(run=_compress)
    decompress = commands.add_parser("decompress", help="restore a file or a folder")
    decompress.set_defaults(run=_decompress)
    defaults = "the signal codec; speech-default for audio with no target", "the package's own"
    for command, default in zip((compress, decompress), defaults, strict=True):
        command.add_argument("source", type=_existing, metavar="IN")
        command.add_argument("target", type=Path, metavar="OUT")
        models = "a model file, a run's folder, speech-low, speech-default or speech-high"
        command.add_argument("--model", help=f"{models} (default: {default})")
        command.add_argument("--force", action="store_true", help="replace an existing output")
    targets = compress.add_argument_group(
        "targets", "The signal codec guarantees one of these. The default is --snr 40."
    ).add_mutually_exclusive_group()
    targets.add_argument(
        "--snr", type=float, metavar="DB", help="the least SNR, by column in a table"
    )
    targets.add_argument(
        "--max-error", type=float, metavar="E", help="the largest error of any value"
    )
    targets.add_argument(
        "--bits", type=float, metavar="B", help="the most bits a row, header included"
    )
    compress.add_argument(
        "--allow-poor", action="store_true", help="write even what is no better than its mean"
    )
    decompress.add_argument("--start", type=int, default=0, help="the first row or sample")
    decompress.add_argument("--stop", type=int, help="the row or sample to end before")
    for command in (evaluate, compress):
        command.add_argument(
            "overrides",
            nargs="*",
            default=[],
            metavar="data.KEY=VALUE",
            help="how to read these files, such as data.first_line=3 or data.missing=-9999",
        )
        command.add_argument(
            "--beam", type=int, help="paths kept in the search (default: the model's)"
        )
    for command in (evaluate, compress, decompress):
        command.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")

    info = commands.add_parser("info", help="check and describe a model or a compressed file")
    info.set_defaults(run=_info)
    info.add_argument("file")
    info.add_argument("--json", action="store_true", help="print JSON")
    for command in (train, evaluate, compress, decompress, info):
        command.add_argument(
            "--import",
            action="append",
            default=[],
            dest="imports",
            metavar="MODULE",
            help="a module or .py file that registers a class of your own",
        )
    return parser

"""`SignalCodec`: the weights of the variable-rate codec."""

import functools
from typing import Any, Self

import torch
from torch import Tensor

from nnvq_torch import shipped
from nnvq_torch._utils.threads import one_thread
from nnvq_torch.codec import Codec
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.sequences import Sequences, as_columns
from nnvq_torch.data.source import MAX_COLUMNS
from nnvq_torch.errors import InputError, check_int
from nnvq_torch.signal import training
from nnvq_torch.signal.engine import Engine
from nnvq_torch.signal.network import CodeTables, Predictor
from nnvq_torch.signal.rotations import MAX_CHANNELS
from nnvq_torch.tensor_file import read_tensors
from nnvq_torch.training.context import Callbacks, Checkpoints, check_not_frozen, fitting
from nnvq_torch.training.settings import FitSettings


class SignalCodec(Codec):
    """A codec for sampled signals, at whatever SNR, largest error or rate `compress` is given.

    A network predicts each value of the signal's subbands, a trellis-coded lattice excites the
    prediction, and the codes are range-coded by the network's probabilities. As constructed, it
    has the package's weights, and its files need no model to open. After `fit`, its files are
    smaller and need it. Coding runs on the CPU, wherever the weights are.

    Args:
        channels: The columns of a signal. A codec of one channel takes any number.

    Example:
        >>> from nnvq_torch import compress, decompress, gauss_markov, snr_db
        >>> x = gauss_markov(5000)
        >>> data = compress(SignalCodec(4), x, snr=30)
        >>> 30 <= snr_db(x, decompress(None, data)) < 30.2
        True
    """

    framing = Framing()
    fit_options = ("steps", "batch_size", "learning_rate")
    domain = "signal"
    writes_files = True
    is_trained = True
    rotation: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = self.dim = check_int("channels", channels, 1, MAX_COLUMNS)
        own = channels if channels <= MAX_CHANNELS else 1  # that have weights of their own
        with torch.random.fork_rng(devices=[]):  # the weights that this draws are replaced
            self.predictor, self.tables = Predictor(own), CodeTables()
        # `torch.eye` on the meta device, where models load, would take seconds to import Dynamo.
        self.register_buffer("rotation", torch.zeros(own, own))
        self._finish_building()

    @property
    def template(self) -> Tensor:
        """A tensor of the device and dtype in which the model trains."""
        return self.rotation

    @property
    def is_fitted(self) -> bool:
        """Whether the weights differ from the package's, so that files need this model."""
        own = self.state_dict()
        return not all(torch.equal(own[name], v.to(own[name])) for name, v in self._start().items())

    def reset_parameters(self) -> None:
        """Forget all fitting, and take the package's weights again."""
        self.load_state_dict(self._start())

    def fit(
        self,
        data: Any,
        seed: int = 0,
        callback: Callbacks = None,
        *,
        steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        warm_start: bool = False,
        checkpoints: Checkpoints | None = None,
        distributed: bool = False,
    ) -> Self:
        """Learn how these signals' channels move together, and what their values tend to be.

        Args:
            data: A tensor or an array, `[..., T, channels]`, or a list of them.
            seed: Decides every random choice.
            callback: `callback(step, metrics)`, or a list of them.
            steps: Gradient steps.
            batch_size: Coded values in each.
            learning_rate: The peak rate.
            warm_start: Whether to go on from the present weights, and not from the package's.
            checkpoints: Where to keep snapshots, and to resume from.
            distributed: Whether all ranks make this call, and share each batch.

        Returns:
            This model, in eval mode.
        """
        check_not_frozen(self)
        settings = FitSettings(steps, batch_size=batch_size, learning_rate=learning_rate)
        keeps_weights = bool(warm_start) and self.is_fitted
        options = checkpoints, distributed, keeps_weights
        with fitting(self.template.device, seed, callback, *options) as context, one_thread():
            pieces = training.read_pieces(Sequences.of(as_columns(data), self.channels), seed)
            if not keeps_weights:
                self.reset_parameters()
                if len(self.rotation) > 1:
                    self.rotation.copy_(torch.from_numpy(training.fit_rotation(pieces)))
            training.train(self.eval(), pieces, settings, context)
        return self

    def engine(self) -> Engine:
        """What `compress` codes with.

        Returns:
            The present weights as integers, on the CPU.
        """
        rotation = self.rotation.to("cpu", torch.float32).double().numpy()
        if not abs(rotation).max() <= 1.001:
            raise InputError("the model's rotation is not one")
        return Engine(self.predictor.in_integers(), self.tables.in_integers(), rotation)

    def _start(self) -> dict[str, Tensor]:
        """The package's weights, for this many channels."""
        own, weights = len(self.rotation), _shipped_weights()
        bias = weights["predictor.channel_bias"].expand(own, -1)
        return weights | {"predictor.channel_bias": bias, "rotation": torch.eye(own, device="cpu")}


@functools.cache
def _shipped_weights() -> dict[str, Tensor]:
    return read_tensors(shipped.path(shipped.SIGNAL))[0]

"""Simulated annealing around any torch optimizer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.clustering.annealing import cooled
from nnvq_torch.errors import InputError, check_float, check_int


class AnnealedOptimizer(Optimizer):
    """`inner`, plus Gaussian noise of variance T_n = T_0 (1 - n/N)³ after step n = 1, 2, ...

    Frozen parameters and groups whose learning rate is zero get no noise.

    Args:
        inner: Any torch optimizer.
        total_steps: N.
        temperature: T_0. A parameter group may carry its own "temperature".
        seed: Decides the noise.
        transient: By default the noise piles up in the weights, so T_0 must be tiny. If true, each
            step's noise is taken out again once the next gradient has been taken at the noisy
            weights. That bears a far higher temperature, and leaves no noise after step N.

    Example:
        >>> weights = torch.zeros(3, requires_grad=True)
        >>> inner = torch.optim.SGD([weights], lr=0.1)
        >>> optimizer = AnnealedOptimizer(inner, total_steps=2, temperature=1.0)
        >>> weights.sum().backward()
        >>> optimizer.step()
        >>> optimizer.temperature
        0.125
    """

    def __init__(
        self,
        inner: Optimizer,
        *,
        total_steps: int,
        temperature: float,
        seed: int = 0,
        transient: bool = False,
    ) -> None:
        if not isinstance(inner, Optimizer):
            raise InputError(f"inner must be a torch optimizer, got {type(inner).__name__}")
        group_defaults = {
            "temperature": check_float("temperature", temperature),
            "anneal_total_steps": check_int("total_steps", total_steps),
            "anneal_seed": check_int("seed", seed, 0),
            "anneal_transient": bool(transient),
            "anneal_step": 0,
            "anneal_variance": 0.0,  # of the latest noise, and which parameters got it
            "anneal_targets": (),
        }
        # The base constructor would replace the inner optimizer's groups; this only sets up hooks.
        self.__setstate__({"inner": inner, "_group_defaults": group_defaults, "_noise": {}})
        self._complete_groups()

    inner: Optimizer
    _group_defaults: dict[str, Any]
    _noise: dict[int, list[Tensor]]  # each group's transient noise, of unit variance

    # Properties, because loading replaces these objects in the inner optimizer.
    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.inner.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.inner.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.inner.defaults

    @property
    def temperature(self) -> float:
        """T_n of the first parameter group, after the n steps taken so far."""
        return _temperature(self.param_groups[0])

    def __getstate__(self) -> dict[str, Any]:
        return {"inner": self.inner, "_group_defaults": self._group_defaults, "_noise": self._noise}

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, whose groups also hold the schedule.

        It has the transient noise too, as another device would draw other noise from the seed.

        Returns:
            What `load_state_dict` takes.
        """
        noise = {
            f"{group}.{index}": values
            for group, tensors in self._noise.items()
            for index, values in enumerate(tensors)
        }
        return self.inner.state_dict() | {"anneal_noise": noise}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume exactly, or start annealing from a plain optimizer's state.

        Args:
            state_dict: From `state_dict` of this class, or of the inner optimizer's.
        """
        state_dict = dict(state_dict)
        noise = state_dict.pop("anneal_noise", {})
        self.inner.load_state_dict(state_dict)
        self._complete_groups()
        self._noise = {
            index: [noise[f"{index}.{i}"].to(p) for i, p in enumerate(_targets(group))]
            for index, group in enumerate(self.param_groups)
            if f"{index}.0" in noise
        }

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which joins the schedule at the current step.

        Args:
            param_group: As the inner optimizer takes it, with a "temperature" if it has its own.
        """
        self.inner.add_param_group(param_group)
        self._complete_groups()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients.

        Args:
            set_to_none: As in any torch optimizer.
        """
        self.inner.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take the inner step, then add noise.

        Args:
            closure: Computes the loss and its gradient again, at the noisy weights.

        Returns:
            What the inner step returns.
        """
        self._complete_groups()
        self.shift_transient_noise(-1)
        loss = self.inner.step() if closure is None else self.inner.step(self._noisy(closure))
        for index, group in enumerate(self.param_groups):
            group["anneal_step"] += 1
            group["anneal_variance"] = 0.0 if group.get("lr") == 0 else _temperature(group)
            group["anneal_targets"] = tuple(
                i for i, parameter in enumerate(group["params"]) if parameter.requires_grad
            )
            self._noise.pop(index, None)
            self._add_noise(group, index, 1)
        return loss

    def shift_transient_noise(self, sign: int) -> None:
        """Take the transient noise out of the weights or put it back, as around a validation.

        Args:
            sign: -1 takes it out, and 1 puts it back.
        """
        for index, group in enumerate(self.param_groups):
            if group["anneal_transient"]:
                self._add_noise(group, index, sign)

    @torch.no_grad()
    def _add_noise(self, group: dict[str, Any], index: int, sign: int) -> None:
        """Add or subtract the group's latest noise."""
        parameters, size = _targets(group), sign * group["anneal_variance"] ** 0.5
        if size == 0 or not parameters:
            return
        if not group["anneal_transient"]:
            for parameter, noise in zip(parameters, _draw_noise(group, index), strict=True):
                parameter.add_(noise, alpha=size)
            return
        if index not in self._noise:
            self._noise[index] = list(_draw_noise(group, index))
        torch._foreach_add_(parameters, self._noise[index], alpha=size)

    def _noisy(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def at_noisy_weights() -> Any:
            self.shift_transient_noise(1)
            try:
                return closure()
            finally:
                self.shift_transient_noise(-1)

        return at_noisy_weights

    def _complete_groups(self) -> None:
        step = self.param_groups[0].get("anneal_step", 0)
        for group in self.param_groups:
            if "anneal_step" not in group:
                group.update({**self._group_defaults, "anneal_step": step, **group})
                check_float("temperature", group["temperature"])


def _temperature(group: dict[str, Any]) -> float:
    return cooled(group["temperature"], group["anneal_step"], group["anneal_total_steps"])


def _targets(group: dict[str, Any]) -> list[Tensor]:
    return [group["params"][i] for i in group["anneal_targets"]]


def _draw_noise(group: dict[str, Any], index: int) -> Iterator[Tensor]:
    """Unit noise for each target, which the group's seed, index and step determine."""
    parameters, keys = _targets(group), (group["anneal_seed"], index, group["anneal_step"])
    devices = dict.fromkeys(parameter.device for parameter in parameters)
    generators = {
        device: seeded_generator(*keys, i, device=device) for i, device in enumerate(devices)
    }
    for parameter in parameters:
        yield torch.empty_like(parameter).normal_(generator=generators[parameter.device])

"""The server's optimisers, which treat a round's aggregated update as a negative gradient (Reddi et al. 2021)."""

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad

from umbel.common.config.schema import StrategyConfig
from umbel.common.errors import RunError
from umbel.common.model.optimizer import Optimizer
from umbel.common.storage.state import State
from umbel.common.wire.binary import all_finite

_MOMENTUM = 0.9  # the default for every optimiser but plain SGD


class ServerOptimizer:
    """Applies each round's aggregated update to the global weights, with the optimiser that `[strategy]` names."""

    def __init__(self, config: StrategyConfig) -> None:
        self._config = config
        self._momentum = config.momentum
        if config.momentum is None:
            self._momentum = 0.0 if config.optimizer == "sgd" else _MOMENTUM
        self.state: State | None = None

    def step(self, vector: Tensor, direction: Tensor) -> Tensor:
        """Return new weights: the flat weights `vector` after one step along the aggregated update `direction`.

        If the new weights aren't finite, raise `RunError` and leave the optimiser's state unchanged.
        """
        config = self._config
        vector = vector.clone()
        gradient = direction.to(vector.dtype, copy=True).neg_()
        if config.optimizer == "adagrad":
            state = self._adagrad(vector, gradient)
        elif config.optimizer == "yogi" or not config.adam_bias_correction:
            state = self._uncorrected(vector, gradient)
        else:
            state = self._pytorch(vector, gradient)
        if not all_finite(vector):
            raise RunError(
                "The global weights overflowed. Lower strategy.lr, or set strategy.aggregate=median.",
                code="weights-overflowed",
            )
        self.state = state
        return vector

    def _pytorch(self, vector: Tensor, gradient: Tensor) -> State:
        config = self._config
        optimizer = Optimizer(
            [vector],
            adam=config.optimizer == "adam",
            momentum=self._momentum,
            nesterov=config.optimizer == "nesterov",
            beta2=config.beta2,
            eps=config.eps,
            state=self.state,
        )
        vector.grad = gradient
        optimizer.step(config.lr)
        vector.grad = None
        return optimizer.state()

    def _adagrad(self, vector: Tensor, gradient: Tensor) -> State:
        config = self._config
        square = self._saved("square", vector)
        options = {"lr": config.lr, "eps": config.eps, "weight_decay": 0.0, "lr_decay": 0.0}
        adagrad([vector], [gradient], [square], [torch.zeros(())], maximize=False, **options)  # type: ignore[arg-type]
        return {"square": square}

    def _uncorrected(self, vector: Tensor, gradient: Tensor) -> State:
        """Take a step of FedAdam or FedYogi as in their paper, without the bias correction that PyTorch applies."""
        config = self._config
        mean = self._saved("mean", vector).lerp_(gradient, 1 - (self._momentum or 0))
        square = self._saved("square", vector)
        latest = gradient.square()
        excess = latest * (square - latest).sign_() if config.optimizer == "yogi" else square - latest
        square.sub_(excess, alpha=1 - config.beta2)
        vector.addcdiv_(mean, square.sqrt().add_(config.eps), value=-config.lr)
        return {"mean": mean, "square": square}

    def _saved(self, name: str, like: Tensor) -> Tensor:
        return self.state[name].to(like.device, copy=True) if self.state else torch.zeros_like(like)

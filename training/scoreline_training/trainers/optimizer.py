"""Gradient updates for any network: optimizer, learning-rate schedule, mixed precision and weight averaging."""

import ctypes
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

from scoreline.errors import DeviceError
from scoreline.scoring.cpu_quota import count_usable_cores
from scoreline_training.trainers.training_data import RecipeSettings

# Parameters, with their learning-rate multiplier.
type ParameterGroup = tuple[Sequence[torch.nn.Parameter], float]

# The one-cycle schedule: the fraction of training spent in warm-up, and the first and last learning-rate multipliers.
_WARMUP_FRACTION, _INITIAL_RATE_SCALE, _FINAL_RATE_SCALE = 0.2, 1 / 25, 1e-3
# The key of a group's learning-rate multiplier. Checkpoints store it in the optimizer's state.
_RATE_SCALE_KEY = "share"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(RecipeSettings):
    # Enables mixed precision and gradient clipping, which only deep networks benefit from.
    is_deep_network: ClassVar[bool] = False

    epochs: int = 12
    patience: int = 2
    batch_size: int = 128
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    optimizer: Literal["adam", "rmsprop"] = "adam"
    schedule: Literal["constant", "one-cycle"] = "constant"
    averaging: float = 0.0


def choose_training_device(requested: str) -> torch.device:
    if requested == "cuda" and not torch.cuda.is_available():
        raise DeviceError("PyTorch finds no CUDA device. Check its build and the NVIDIA driver, or use --device cpu.")
    return torch.device("cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu")


def limit_threads() -> None:
    """Apply the container's CPU quota. By default PyTorch uses the host's core count."""
    torch.set_num_threads(min(torch.get_num_threads(), count_usable_cores()))


def _retain_freed_memory() -> None:
    """Stop glibc from unmapping each step's tensors: the resulting page faults can take half of a step's time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None:
        mallopt(_M_MMAP_THRESHOLD, 1 << 28)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _choose_autocast_dtype(network: torch.nn.Module, device: torch.device) -> torch.dtype | None:
    """Return the 16-bit dtype that `device` supports natively. PyTorch uses cuDNN's LSTM in fp16 but not in bf16."""
    if device.type == "cuda":
        has_lstm = any(isinstance(module, torch.nn.LSTM) for module in network.modules())
        supports_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if supports_bf16 and not has_lstm else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else None


class GradientTrainer:
    """The task-independent part of a `Trainer` that uses gradient descent."""

    def __init__(
        self,
        network: torch.nn.Module,
        settings: OptimizerSettings,
        device: torch.device,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        """If `groups` is given, every parameter outside it is frozen."""
        _retain_freed_memory()
        self.network, self.settings, self.device = network.to(device), settings, device
        if groups:
            network.requires_grad_(False)
        groups = groups or [([parameter for parameter in network.parameters() if parameter.requires_grad], 1.0)]
        self._parameters = [parameter.requires_grad_() for parameters, _ in groups for parameter in parameters]
        param_groups = [{"params": list(parameters), _RATE_SCALE_KEY: scale} for parameters, scale in groups]
        self._optimizer = (
            torch.optim.AdamW(param_groups, betas=(0.9, 0.99), weight_decay=settings.weight_decay, fused=True)
            if settings.optimizer == "adam"
            else torch.optim.RMSprop(param_groups, alpha=0.9, eps=1e-7, weight_decay=settings.weight_decay)
        )
        self._autocast_dtype = _choose_autocast_dtype(network, device) if settings.is_deep_network else None
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._autocast_dtype == torch.float16)
        self._averages = [parameter.detach().clone() for parameter in self._parameters] if settings.averaging else []

    def use_mixed_precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._autocast_dtype, enabled=self._autocast_dtype is not None)

    def accumulate_gradients(self, loss: torch.Tensor) -> None:
        torch.autograd.backward(self._scaler.scale(loss))

    def apply_gradients(self, progress: float, steps_per_epoch: int) -> None:
        settings = self.settings
        rate = settings.learning_rate * (_compute_one_cycle_scale(progress) if settings.schedule == "one-cycle" else 1)
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group[_RATE_SCALE_KEY]
        if settings.is_deep_network:
            self._scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        # The moving average spans at most a third of the steps so far, so that the initial weights decay quickly.
        average_steps = min(settings.averaging, progress * settings.epochs / 3) * steps_per_epoch
        for average, parameter in zip(self._averages, self._parameters, strict=False):
            average.lerp_(parameter.detach(), 1 / max(average_steps, 1))

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """Run the network as it would be exported: with averaged weights, and without dropout or gradients."""
        self._swap_averaged_weights()
        try:
            with torch.no_grad(), self.use_mixed_precision():
                self.network.eval()
                yield
        finally:
            self._swap_averaged_weights()

    def finish_training(self) -> None:
        self._swap_averaged_weights()
        self.network.eval()

    def get_weights(self) -> dict[str, torch.Tensor]:
        return {str(index): weights.detach() for index, weights in enumerate(self._averages or self._parameters)}

    def state_dict(self) -> dict[str, Any]:
        states = {name: component.state_dict() for name, component in self._get_components().items()}
        return {"average": self._averages} | states

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages = [weights.to(self.device) for weights in state["average"]]
        for name, component in self._get_components().items():
            if state[name]:  # a disabled scaler's state is empty
                component.load_state_dict(state[name])

    def _get_components(self) -> dict[str, Any]:
        return {"network": self.network, "optimizer": self._optimizer, "scaler": self._scaler}

    def _swap_averaged_weights(self) -> None:
        for average, parameter in zip(self._averages, self._parameters, strict=False):
            average.data, parameter.data = parameter.data, average.data


def _compute_one_cycle_scale(progress: float) -> float:
    if progress < _WARMUP_FRACTION:
        min_scale, phase = _INITIAL_RATE_SCALE, progress / _WARMUP_FRACTION
    else:
        min_scale, phase = _FINAL_RATE_SCALE, (1 - progress) / (1 - _WARMUP_FRACTION)
    return min_scale + (1 - min_scale) * (1 - math.cos(math.pi * phase)) / 2

"""The optimisers of a run, and their state as named tensors."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastattn import _torch
from fastattn.models.model import Transformer
from fastattn.models.training.settings import TrainingSettings


class Muon(torch.optim.Optimizer):
    """Momentum whose update is brought near an orthogonal matrix (Jordan et al., 2024).

    torch's own iterates in bf16, one matrix at a time, which on most CPUs costs more than the rest
    of a small model's step. This one stacks matrices of one shape, in their own dtype.
    """

    MOMENTUM = 0.95
    ITERATIONS = 3
    POLYNOMIAL = (3.4445, -4.7750, 2.0315)
    UPDATE_RMS = 0.2  # about AdamW's, so that one learning rate serves both

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices = group["params"]
            for matrix in matrices:
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            gradients = [matrix.grad for matrix in matrices]
            momenta = [self.state[matrix]["momentum"] for matrix in matrices]
            _torch.foreach_lerp_(momenta, gradients, 1 - self.MOMENTUM)
            nesterov = torch.stack(_torch.foreach_lerp(gradients, momenta, self.MOMENTUM))
            updates = self._orthogonalised(nesterov).unbind()
            _torch.foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            _torch.foreach_add_(matrices, updates, alpha=-group["lr"])

    def _orthogonalised(self, x: Tensor) -> Tensor:
        """Brings each matrix's singular values to about one, by Newton-Schulz iterations."""
        if x.shape[1] > x.shape[2]:
            return self._orthogonalised(x.mT).mT
        a, b, c = self.POLYNOMIAL
        x = x / _norms(x)
        for iteration in range(self.ITERATIONS):
            gram = x @ x.mT
            if iteration == 0:
                # A tighter bound on the largest singular value, which saves an iteration.
                bound = _norms(gram)
                x, gram = x.mul_(bound.rsqrt()), gram.div_(bound)
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            x = factor @ x
        return x.mul_(self.UPDATE_RMS * x[0].numel() ** 0.5 / _norms(x))


class Optimizers:
    """AdamW for everything, or Muon for the layers' matrices and AdamW for the rest."""

    def __init__(self, model: Transformer, settings: TrainingSettings) -> None:
        self._parameters = dict(model.named_parameters())
        linears = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
        by_muon = set(linears) if settings.optimizer == "muon" else set()
        rest = [p for p in self._parameters.values() if p not in by_muon]
        groups = [
            {"params": [p for p in rest if p.dim() > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in rest if p.dim() == 1], "weight_decay": 0.0},
        ]
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
        ]
        if by_muon:
            self._optimizers.append(Muon(linears, settings.weight_decay))

    def step(self, learning_rate: float) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """The state, keyed as "parameter/kind" and so independent of torch's numbering."""
        return {
            f"{name}/{kind}": tensor
            for name, parameter in self._parameters.items()
            for optimizer in self._optimizers
            for kind, tensor in optimizer.state.get(parameter, {}).items()
        }

    def load(self, state: dict[str, Tensor]) -> None:
        owners = {
            parameter: optimizer
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        for key, tensor in state.items():
            name, kind = key.split("/")
            parameter = self._parameters[name]
            if (kind == "momentum") != isinstance(owners[parameter], Muon):
                raise ValueError(f"the state {key} is not that of the optimiser in its settings")
            if tensor.shape != (() if kind == "step" else parameter.shape):
                raise ValueError(f"the optimiser's state {key} has the wrong shape")
            owners[parameter].state[parameter][kind] = tensor.to(parameter.device, copy=True)


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_(min=1e-12)

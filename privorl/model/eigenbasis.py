"""The coordinates in which SOAP runs Adam: the eigenvectors of each layer's G Gᵀ and Gᵀ G."""

import torch
from torch import Tensor, nn

MEMORY = 0.97
# Steps between decompositions, once the first few have passed.
REFRESH = 16
# A longer side keeps its own coordinates, since a decomposition's time grows with its cube.
LONGEST_SIDE = 320
# Of a layer's mean gradient size. Directions that no row excites hold only rounding, and must stay still.
DAMPING = 0.03


class Eigenbasis:
    """Each Linear layer is one matrix, with its bias as a last column."""

    def __init__(self, module: nn.Module) -> None:
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        parameters, device = list(module.parameters()), layers[0].weight.device
        sizes = [parameter.numel() for parameter in parameters]
        places: dict[Tensor, Tensor] = dict(
            zip(parameters, torch.arange(sum(sizes), device=device).split(sizes), strict=True)
        )
        joined = [
            torch.column_stack([places[layer.weight].view_as(layer.weight), places[layer.bias]])
            for layer in layers
        ]
        self._shapes = [matrix.shape for matrix in joined]
        self._order = torch.cat([matrix.flatten() for matrix in joined])
        self._inverse = self._order.argsort()
        self._flat = torch.zeros(sum(sizes), device=device)
        self._matrices = self._views(self._flat)
        # For each layer and side, the running second moment and its eigenvectors.
        self._sides = [
            [
                torch.stack([torch.zeros(n, n), torch.eye(n)]).to(device) if 1 < n <= LONGEST_SIDE else None
                for n in shape
            ]
            for shape in self._shapes
        ]
        self._moments, self._vectors = (
            [[None if side is None else side[part] for side in sides] for sides in self._sides]
            for part in range(2)
        )
        self.state = {"floors": torch.zeros_like(self._flat)} | {
            f"basis-{n}-{m}": side
            for n, sides in enumerate(self._sides)
            for m, side in enumerate(sides)
            if side is not None
        }

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def enter(self, gradient: Tensor, number: int, momentum: Tensor, variance: Tensor) -> Tensor:
        """Gradient `number`, counted from 1, in the basis. Adam's moments follow when that turns."""
        torch.index_select(gradient, 0, self._order, out=self._flat)
        for matrix, (left, right) in zip(self._matrices, self._moments, strict=True):
            if left is not None:
                left.addmm_(matrix, matrix.T, beta=MEMORY, alpha=1 - MEMORY)
            if right is not None:
                right.addmm_(matrix.T, matrix, beta=MEMORY, alpha=1 - MEMORY)
        # Output layers start at zero, so the others have their first gradients in the second step.
        if number in (1, 2, 4, 8) or number % REFRESH == 0:
            self._turn(momentum, variance)
        for matrix, (left, right) in zip(self._matrices, self._vectors, strict=True):
            _transform(matrix, None if left is None else left.T, right)
        return self._flat

    def leave(self, momentum: Tensor, size: Tensor) -> Tensor:
        """Adam's update, in the order of the module's parameters."""
        torch.div(momentum, size.add_(self.state["floors"]), out=self._flat)
        for matrix, (left, right) in zip(self._matrices, self._vectors, strict=True):
            _transform(matrix, left, None if right is None else right.T)
        return self._flat.index_select(0, self._inverse)

    def _turn(self, momentum: Tensor, variance: Tensor) -> None:
        views = map(self._views, (momentum, variance, self.state["floors"]))
        for sides, matrix, mean, square, floor in zip(self._sides, self._matrices, *views, strict=True):
            left, right = (None if side is None else _decompose(side) for side in sides)
            _transform(mean, None if left is None else left.T, right)
            _transform(square, None if left is None else left.T**2, None if right is None else right**2)
            floor.copy_(DAMPING * matrix.square().mean().sqrt())


def _decompose(side: Tensor) -> Tensor:
    """Renews the eigenvectors, and returns the new ones in the coordinates of the old."""
    moment = side[0].nan_to_num(0, 0, 0)
    # The ridge keeps denormals, which are slow and can stop convergence, out of the decomposition.
    moment = moment / moment.abs().max().clamp(min=1e-30) + 1e-6 * torch.eye(len(moment), device=side.device)
    vectors = torch.linalg.eigh(moment.double())[1].float()
    change = side[1].T @ vectors
    side[1] = vectors
    return change


def _transform(matrix: Tensor, left: Tensor | None, right: Tensor | None) -> None:
    if left is not None and right is not None:
        torch.mm(left @ matrix, right, out=matrix)
    elif left is not None:
        matrix.copy_(left @ matrix)
    elif right is not None:
        matrix.copy_(matrix @ right)

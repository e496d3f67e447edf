"""The sum of the units' clipped gradients from one backward pass (book-keeping: Bu et al. 2023)."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

# The weights may come from another site, so norms are upper bounds even under the worst rounding.
# A float32 sum of n products is off by at most half of n times this, as a share of their absolute sum.
ROUNDING = 2.0**-23
# For the roundings whose number does not grow with a layer's size.
MARGIN = 1e-4
# More than all that a sum of squares can lose to underflow. A huge input would magnify that loss.
UNDERFLOW = 1e-28


def check_covered(module: nn.Module) -> None:
    """Refuses a module with anything to learn that `add_clipped` would not clip."""
    seen: set[Tensor] = set()
    for name, layer in module.named_modules():
        own = set(layer.parameters(recurse=False))
        plain = type(layer) is nn.Linear and layer.bias is not None and own == {layer.weight, layer.bias}
        # A shared weight's gradient is a sum over its layers, and running statistics would be raw data.
        if (own and not plain) or own & seen or hasattr(layer, "running_mean"):
            raise ValueError(f'Clipping covers unshared Linear layers with a bias, and "{name}" is not one.')
        seen |= own


def add_clipped(module: nn.Module, losses: Callable[[], Tensor], clip: Tensor | float) -> Tensor:
    """Adds to each parameter's `grad` the units' gradients, each divided by max(its norm, clip).

    So one unit moves the sum by at most 1. `losses` runs the module and gives one loss for each unit.
    Returns the units' norms, with infinity for a unit that was left out because it overflowed.
    """
    with _full_precision():
        with _recording(module) as calls:
            loss = losses()
        # Asking only for the outputs' gradients makes autograd skip the weights' products.
        gradients = torch.autograd.grad(loss.sum(), [output for _, output in calls.values()])
        with torch.no_grad():
            layers = [
                _Layer(layer, inputs, gradient, len(loss))
                for (layer, (inputs, _)), gradient in zip(calls.items(), gradients, strict=True)
            ]
            grams = _Grams()
            norms = torch.stack([layer.squared_norms(grams) for layer in layers]).sum(0).sqrt()
            finite = norms.isfinite()
            norms = norms.where(finite, torch.inf)
            margin = MARGIN + ROUNDING / 2 * max(layer.terms for layer in layers)
            factors = (1 - margin) / norms.clamp(min=clip)
            # Zero times NaN is NaN. On a GPU, asking whether there is one would stall it.
            clean = not finite.is_cuda and bool(finite.all())
            for layer in layers:
                layer.accumulate(factors, None if clean else finite)
    return norms


class _Layer:
    """A unit's gradient for a Linear layer is the sum over its rows of (output gradient) x (input)."""

    def __init__(self, layer: nn.Linear, inputs: Tensor, gradient: Tensor, units: int) -> None:
        if len(inputs) != units:
            raise ValueError("Clipping needs the unit as the first axis of every Linear layer's input.")
        self.layer = layer
        self.inputs = inputs.reshape(units, -1, layer.in_features)
        self.gradient = gradient.reshape(units, -1, layer.out_features)
        self.each: Tensor | None = None
        # The most terms that add up, one after another, to a squared norm.
        self.terms = layer.in_features + layer.out_features + 2 * self.inputs.shape[1]

    def squared_norms(self, gram: "_Grams") -> Tensor:
        inputs, gradient = self.inputs, self.gradient
        rows, fan_in, fan_out = inputs.shape[1], inputs.shape[2], gradient.shape[2]
        # The bias is a weight on an input of 1.
        if rows == 1:
            return torch.addcmul(gram(gradient), gram(gradient), gram(inputs))
        # A unit's own gradient also replaces the weighted product, so it pays sooner than its size says.
        if 3 * rows * (fan_in + fan_out) > 2 * fan_in * fan_out:
            self.each, self.gradient = gradient.mT @ inputs, gradient.sum(1, keepdim=True)
            # In two stages, since one long sum would drop its small terms.
            lines = _square_sum(self.each.view(len(inputs), -1, max(fan_in, fan_out)))
            return lines.sum(1).add_(gram(self.gradient))
        products = torch.addcmul(gram(gradient), gram(gradient), gram(inputs))
        # Rows that cancel leave only rounding error, which must not pass for a small norm.
        uncancelled = products.diagonal(dim1=1, dim2=2).sqrt().sum(1).square_()
        return products.sum(2).sum(1).abs_().add_(uncancelled, alpha=ROUNDING * self.terms)

    def accumulate(self, factors: Tensor, finite: Tensor | None) -> None:
        inputs, gradient = self.inputs if self.each is None else self.each, self.gradient
        if finite is not None:
            inputs, gradient = (x.where(finite[:, None, None], 0) for x in (inputs, gradient))
        weight, bias = self.layer.weight.grad, self.layer.bias.grad
        assert weight is not None and bias is not None
        each_row = factors if gradient.shape[1] == 1 else factors.repeat_interleave(gradient.shape[1])
        gradient = gradient.flatten(0, 1).T
        bias.addmv_(gradient, each_row)
        if self.each is not None:
            weight.view(-1).addmv_(inputs.flatten(1).T, factors)
        elif len(gradient) < inputs.shape[2]:
            weight.addmm_(gradient * each_row, inputs.flatten(0, 1))
        else:
            weight.addmm_(gradient, inputs.flatten(0, 1) * each_row[:, None])


class _Grams:
    """The products of each unit's rows with each other. Layers often share an input or a gradient."""

    def __init__(self) -> None:
        # Holding each tensor keeps its address from being used again.
        self._known: dict[tuple, tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        key = x.data_ptr(), x.shape, x.stride()
        if key not in self._known:
            if x.shape[1] == 1:
                gram = _square_sum(x[:, 0]).add_(UNDERFLOW)
            else:
                gram = x @ x.mT
                gram.diagonal(dim1=1, dim2=2).add_(UNDERFLOW)
            self._known[key] = x, gram
        return self._known[key][1]


def _square_sum(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1).square_()


@contextlib.contextmanager
def _recording(module: nn.Module) -> Iterator[dict[nn.Linear, tuple[Tensor, GradientEdge]]]:
    calls: dict[nn.Linear, tuple[Tensor, GradientEdge]] = {}

    def record(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
        if layer in calls:
            raise ValueError("Clipping needs each Linear layer to run once a pass.")
        calls[layer] = inputs[0].detach(), get_gradient_edge(output)

    hooks = [
        layer.register_forward_hook(record) for layer in module.modules() if isinstance(layer, nn.Linear)
    ]
    try:
        yield calls
        if len(calls) < len(hooks):
            raise ValueError("Clipping needs each Linear layer to run once a pass.")
    finally:
        for hook in hooks:
            hook.remove()


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    # Importing d3rlpy turns on TF32 products, whose rounding would loosen the norms. These settings, unlike
    # torch.get_float32_matmul_precision, can be read whichever way they were set.
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    reduced = [(b, b.fp32_precision) for b in backends if b.fp32_precision not in ("ieee", "none")]
    for backend, _ in reduced:
        backend.fp32_precision = "ieee"
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False), torch.enable_grad():
            yield
    finally:
        for backend, before in reduced:
            # "none" inherits a wider setting, and one that was inherited has to go on following that.
            backend.fp32_precision = "none"
            if backend.fp32_precision != before:
                backend.fp32_precision = before

"""All randomness that touches sensitive units. Nothing here takes a seed or can be saved."""

import math
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

# Noised values are rounded to about this share of the noise's deviation.
GRID = 2.0**-12
BLOCK = 1 << 17
_ZEROS = memoryview(bytes(8 * BLOCK))


class SecureStream:
    """AES-256 in counter mode, keyed by the operating system."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self._cipher = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(os.urandom(16))).encryptor()

    def _words(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = count * dtype.itemsize
        # The copy from pinned memory is queued behind the GPU's work, so the host runs on ahead.
        buffer = torch.empty(size + 16, dtype=torch.uint8, pin_memory=device.type == "cuda")
        view = memoryview(buffer.numpy())  # type: ignore[arg-type]
        for start in range(0, size, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: size - start], view[start:])
        return buffer[:size].view(dtype).to(device, non_blocking=True)

    def uniform(self, *shape: int) -> Tensor:
        """Multiples of 2^-24 in [0, 1)."""
        words = self._words(math.prod(shape), torch.int32, self.device)
        return words.bitwise_and_(2**24 - 1).float().mul_(2.0**-24).view(shape)

    def normal(self, *shape: int) -> Tensor:
        """For diffusion noise, on which the guarantee does not rest."""
        count = math.prod(shape)
        radius, turn = self.uniform(2, (count + 1) // 2)
        return _box_muller(radius.add_(2.0**-24), turn)[:count].view(shape)

    def _fine_uniform(self, count: int) -> Tensor:
        """In (0, 1], on the host, with at least 39 significant bits, so that Gaussian tails never end."""
        words = self._words(count, torch.int64, torch.device("cpu"))
        uniform = words.bitwise_and_(2**63 - 1).double().add_(0.5).mul_(2.0**-63)
        if count and uniform.min() < 2.0**-24:
            small = uniform < 2.0**-24
            uniform[small] = 2.0**-24 * self._fine_uniform(int(small.sum()))
        return uniform

    def add_noise(self, values: Tensor, deviation: float) -> None:
        """The Gaussian mechanism, in place, on a flat tensor.

        Floating-point attacks (Mironov 2012; Jin et al. 2022) read the low bits of a result, where some
        patterns are possible under one input only. We add in float64 and then round to a grid that depends on
        nothing private and is far coarser than the noise's own spacing, which erases those bits.
        """
        if deviation == 0:
            return
        grid = 2.0 ** math.floor(math.log2(deviation * GRID))
        for part in values.split(BLOCK):
            uniform = self._fine_uniform(len(part) + len(part) % 2)
            if values.is_cuda:
                uniform = uniform.pin_memory().to(values.device, non_blocking=True)
            noised = (
                _box_muller(*uniform.chunk(2))[: len(part)].mul_(deviation / grid).add_(part, alpha=1 / grid)
            )
            # Adding zero turns -0.0 into 0.0, whose sign would be one bit finer than the grid.
            part.copy_(noised.round_().mul_(grid).add_(0.0))

    def poisson(self, population: int, rate: float) -> np.ndarray:
        """Each index on its own with chance `rate`, by geometric jumps, in time that follows the batch."""
        if rate >= 1:
            return np.arange(population)
        parts, position = [np.zeros(0)], -1.0
        while position < population:
            uniform = self._fine_uniform(int(1.05 * rate * population) + 64).numpy()
            parts.append(position + np.cumsum(np.floor(np.log(uniform) / math.log1p(-rate)) + 1))
            position = parts[-1][-1]
        chosen = np.concatenate(parts)
        return chosen[chosen < population].astype(np.int64)

    def fractions(self, *shape: int) -> np.ndarray:
        """Uniform in [0, 1) on the host, for choosing rows."""
        return self._fine_uniform(math.prod(shape)).numpy().reshape(shape) % 1


def _box_muller(radius: Tensor, turn: Tensor) -> Tensor:
    radius, turn = radius.log_().mul_(-2).sqrt_(), turn.mul_(2 * math.pi)
    result = radius.new_empty((2, len(radius)))
    torch.cos(turn, out=result[0])
    torch.sin(turn, out=result[1])
    return result.mul_(radius).view(-1)

"""Memory for the arguments of a call: any strides and alignment, inside 0xFF bytes that are checked afterwards."""

from contextlib import contextmanager

import torch
from grouped_oracle import PoisonedAllocations, bits
from oracle import like, upload

GUARD = 4096


class Buffers:
    def __init__(self, draw, checks, device):
        self._draw, self._checks, self.device = draw, checks, device
        self._inputs, self._outputs = [], []

    def _strides(self, shape, itemsize):
        """Axes in any order, each padded or sliced."""
        draw, axes = self._draw, list(reversed(range(len(shape))))
        kind = draw.pick("aligned", "ragged", "transposed", "transposed and aligned", "shuffled", "sliced")
        if kind.startswith("transposed"):
            axes[:2] = reversed(axes[:2])
        axes = draw.shuffled(axes) if kind == "shuffled" else axes
        strides, stride = [0] * len(shape), draw.between(2, 3) if kind == "sliced" else 1
        for axis in axes:
            strides[axis], stride = stride, stride * max(shape[axis], 1)
            if kind.endswith("aligned"):
                stride += -stride % (16 // itemsize) + draw.pick(0, 16)
            elif kind != "transposed":
                stride += draw.between(0, 3)
        return strides

    def _place(self, name, shape, dtype, is_contiguous=False, alignment=None):
        """Returns the whole buffer, and the view of it."""
        draw, itemsize = self._draw, dtype.itemsize
        strides, offset = torch.empty(shape, device="meta").stride(), draw.pick(0, 0, 16, 48, 128)
        if draw.chance(draw.untidiness) and not is_contiguous:
            strides = self._strides(shape, itemsize)
            draw.note(**{f"{name}.strides": tuple(strides)})
        if draw.chance(draw.untidiness / 2):
            offset += (alignment or itemsize) * draw.between(1, 7)
        draw.note(**{f"{name}.offset": offset % 16 or None})
        extent = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        buffer = torch.full((2 * GUARD + offset + extent * itemsize,), 255, dtype=torch.uint8, device=self.device)
        return buffer, buffer.view(dtype).as_strided(shape, strides, (GUARD + offset) // itemsize)

    def watch(self, name, tensor):
        self._inputs.append((name, tensor, tensor.clone()))

    def input(self, name, tensor, is_contiguous=False):
        """The same values elsewhere. An axis that is broadcast stays so. Anything but a tensor is passed on."""
        if not isinstance(tensor, torch.Tensor):
            return tensor
        source = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        if not is_contiguous:
            source = source[tuple(slice(None if stride else 1) for stride in source.stride())]
        buffer, view = self._place(name, source.shape, source.dtype, is_contiguous)
        view.copy_(upload(source, self.device))
        self.watch(name, buffer)
        return view.expand(tensor.shape).view(tensor.dtype)

    def indices(self, name, tensor):
        return self.input(name, tensor.long() if self._draw.chance(0.5) else tensor)

    def operand(self, name, x, offsets=None):
        """A float or quantized input. `offsets` take the place of any that it has."""
        if isinstance(x, torch.Tensor):
            return self.input(name, x)
        return like(
            x,
            data=self.input(f"{name}.data", x.data),
            scales=self.input(f"{name}.scales", x.scales, x.scale_layout != "linear"),
            tensor_scale=self.input(f"{name}.tensor_scale", x.tensor_scale),
            offsets=None if x.offsets is None else offsets,
        )

    def output(self, name, shape, dtype, **options):
        buffer, view = self._place(name, shape, dtype, **options)
        self._outputs.append((name, buffer, view))
        return view

    def workspace(self, size):
        self._draw.note(workspace=size)
        return self.output("workspace", (size,), torch.uint8, is_contiguous=True, alignment=16)

    @contextmanager
    def allocations(self):
        """Within this, what the library allocates is poisoned and guarded too."""
        with PoisonedAllocations("the library wrote outside its tensors", self._checks.add):
            torch.empty(0, device=self.device)  # A call may rightly allocate nothing.
            yield

    def check(self):
        for name, tensor, before in self._inputs:
            self._checks.same_bits(tensor, before, f"input {name} was changed")
        for name, buffer, view in self._outputs:
            rest = buffer.clone()
            bits(rest.view(view.dtype)).as_strided(view.shape, view.stride(), view.storage_offset()).fill_(-1)
            self._checks.add(rest == 255, rest, 255, f"bytes around {name} were written")

"""Moves gradients from autograd into the buckets, with as few Python hooks as possible.

A parameter is *bound* when its `.grad` is a view of the bucket: autograd then adds in place, and the view's version
counter tells afterwards whether it did. A hook is needed only where that cannot work: for another dtype, under
ZeRO-2, for a first gradient that is to overwrite, and to learn that a bucket is ready to be reduced.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.reducers import Reducer
from lightning_pp.utils.grad_hooks import OwnHook
from lightning_pp.utils.streams import HomeStream
from lightning_pp.utils.torch_compat import foreach_zero, version_of

# From this many elements, one hook call that copies the first gradient is cheaper than zeroing and adding.
_COPY_FIRST = 2**16


class GradAccumulator:
    """Watches the trained parameters for the length of one batch."""

    def __init__(self, reducer: Reducer, *, release: bool) -> None:
        self._reducer = reducer
        self._release = release
        self._is_paused = False
        self._bound: dict[BucketParam, tuple[Tensor, int]] = {}
        self._hooks: dict[BucketParam, RemovableHandle] = {}

    def begin(self) -> None:
        reducer = self._reducer
        self._stream = HomeStream(reducer.device)
        reducer.begin_batch()
        reducer.call_before_launch(self._collect_bucket)
        bound = []
        for bucket in reducer.buckets:
            binds = self._can_bind(bucket)
            for param in bucket.params:
                param.tensor.grad = None
                if not param.trainable:
                    continue
                if binds and (param in reducer.filled or (param.numel < _COPY_FIRST and not self._release)):
                    bound.append(param)
                else:
                    self._watch(param)
        if empty := [reducer.view(param) for param in bound if param not in reducer.filled]:
            foreach_zero(empty)
        for param in bound:
            self._bind(param)

    def end(self) -> None:
        self._unhook()
        for bucket in self._reducer.buckets:
            self._collect_bucket(bucket)

    def abort(self) -> None:
        self._unhook()
        for bucket in self._reducer.buckets:
            for param in bucket.params:
                self._note_additions(param)
                param.tensor.grad = None
        self._bound.clear()
        self._reducer.abort_batch()

    @contextmanager
    def backward_pass(
        self, chunks: Sequence[int], *, last: bool, expected: Iterable[Tensor] | None = None
    ) -> Iterator[None]:
        for param in self._reducer.begin_pass(chunks, last, None if expected is None else set(map(id, expected))):
            self._watch(param)
        yield
        self._reducer.end_pass(chunks, last)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def add(self, param: BucketParam, grad: Tensor) -> None:
        self._store(param, grad)
        self._reducer.arrived(param)

    def add_product(self, param: BucketParam, a: Tensor, b: Tensor) -> None:
        a, b = a.detach(), b.detach()
        if a.dtype == b.dtype == param.bucket.grad_dtype and (a.shape[0], b.shape[-1]) == param.shape:
            self._note_additions(param)
            target, fresh = self._reducer.target(param)
            if fresh:
                torch.mm(a, b, out=target)
            else:
                target.addmm_(a, b)
        else:
            self._store(param, product(a, b).reshape(param.shape))
        self._reducer.arrived(param)

    def _watch(self, param: BucketParam) -> None:
        if param not in self._hooks and param.tensor.requires_grad:
            self._hooks[param] = OwnHook(self._on_gradient, param).register(param.tensor)

    def _can_bind(self, bucket: Bucket) -> bool:
        return bucket.dtype == bucket.grad_dtype and not self._reducer.scatters and self._reducer.is_open(bucket)

    def _bind(self, param: BucketParam) -> None:
        view = param.tensor.grad = self._reducer.view(param)
        self._bound[param] = (view, version_of(view))

    def _unhook(self) -> None:
        self._reducer.call_before_launch(None)
        for handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()

    def _on_gradient(self, param: BucketParam, tensor: Tensor) -> None:
        if self._is_paused:
            return
        view, version = self._bound.get(param, (None, 0))
        # The hook also fires when a backward function returns None for the parameter.
        if tensor.grad is None or (tensor.grad is view and version_of(tensor.grad) == version):
            return
        with self._stream.entered(tensor.grad):  # Autograd is on the stream of the forward pass, which may be another.
            self._collect(param)
            if param in self._reducer.filled and self._can_bind(param.bucket):
                self._bind(param)
                # Autograd adds in place from now on. `backward_pass` hooks it again for the pass that launches.
                self._hooks.pop(param).remove()
            self._reducer.arrived(param)

    def _collect_bucket(self, bucket: Bucket) -> None:
        """Unbind the bucket's parameters, since autograd must not add into a bucket that is being reduced."""
        for param in bucket.params:
            self._collect(param)

    def _note_additions(self, param: BucketParam) -> None:
        if param in self._bound:
            view, version = self._bound[param]
            if version_of(view) != version:
                self._reducer.mark_filled(param)

    def _collect(self, param: BucketParam) -> None:
        """Hand whatever is in `.grad` to the reducer, and leave it None."""
        self._note_additions(param)
        view, _ = self._bound.pop(param, (None, 0))
        grad = param.tensor.grad
        if grad is None:
            return
        param.tensor.grad = None
        if grad is view or not param.listed:
            return
        if view is not None and grad.requires_grad:
            # With `create_graph`, autograd adds out of place, so this is the sum and not an addend.
            self._reducer.mark_empty(param)
        self._store(param, grad)

    def _store(self, param: BucketParam, grad: Tensor) -> None:
        self._note_additions(param)
        target, fresh = self._reducer.target(param)
        grad = grad.detach()
        if grad.layout != torch.strided:
            (target.zero_() if fresh else target).add_(grad.to(target.dtype))
        elif fresh:
            target.copy_(grad)
        else:
            target.add_(grad)


def product(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(a.dtype, b.dtype)
    with torch.autocast(a.device.type, enabled=False):
        return a.detach().to(dtype) @ b.detach().to(dtype)

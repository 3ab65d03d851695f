"""Takes gradients from autograd into the buckets, with as few Python hooks as possible.

A slot is *bound* when its `.grad` is its place in the bucket: autograd then adds in place, and the view's version
counter tells afterwards whether it did. A hook is needed only where that cannot work: for another dtype, under
stage 2, for a first gradient that is to overwrite, and to see a bucket become ready.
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
from lightning_pp.utils.torch_compat import foreach_zero, version_of

# From this many elements, one hook call that copies the first gradient is cheaper than zeroing and adding.
_COPY_FIRST = 2**16


class GradAccumulator:
    """Watches the trained parameters for the length of one batch."""

    def __init__(self, reduction: Reducer, *, release: bool) -> None:
        self._reduction = reduction
        self._release = release
        self._bound: dict[BucketParam, tuple[Tensor, int]] = {}
        self._hooks: dict[BucketParam, RemovableHandle] = {}

    def begin(self) -> None:
        reduction = self._reduction
        reduction.begin_batch()
        reduction.call_before_launch(self._let_go)
        bound = []
        for bucket in reduction.buckets:
            binds = self._can_bind(bucket)
            for slot in bucket.slots:
                slot.param.grad = None
                if not slot.trainable:
                    continue
                if binds and (slot in reduction.filled or (slot.numel < _COPY_FIRST and not self._release)):
                    bound.append(slot)
                else:
                    self._watch(slot)
        if empty := [reduction.view(slot) for slot in bound if slot not in reduction.filled]:
            foreach_zero(empty)
        for slot in bound:
            self._bind(slot)

    def end(self) -> None:
        self._unhook()
        for bucket in self._reduction.buckets:
            self._let_go(bucket)

    def abort(self) -> None:
        self._unhook()
        for bucket in self._reduction.buckets:
            for slot in bucket.slots:
                self._note_additions(slot)
                slot.param.grad = None
        self._bound.clear()
        self._reduction.abort_batch()

    @contextmanager
    def backward_pass(
        self, chunks: Sequence[int], *, last: bool, expected: Iterable[Tensor] | None = None
    ) -> Iterator[None]:
        for slot in self._reduction.begin_pass(chunks, last, None if expected is None else set(map(id, expected))):
            self._watch(slot)
        yield
        self._reduction.end_pass(chunks, last)

    def add(self, slot: BucketParam, grad: Tensor) -> None:
        self._store(slot, grad)
        self._reduction.arrived(slot)

    def add_product(self, slot: BucketParam, a: Tensor, b: Tensor) -> None:
        a, b = a.detach(), b.detach()
        if a.dtype == b.dtype == slot.bucket.grad_dtype and (a.shape[0], b.shape[-1]) == slot.shape:
            self._note_additions(slot)
            target, fresh = self._reduction.target(slot)
            if fresh:
                torch.mm(a, b, out=target)
            else:
                target.addmm_(a, b)
        else:
            self._store(slot, product(a, b).reshape(slot.shape))
        self._reduction.arrived(slot)

    def _watch(self, slot: BucketParam) -> None:
        if slot not in self._hooks and slot.param.requires_grad:
            self._hooks[slot] = slot.param.register_post_accumulate_grad_hook(OwnHook(self._on_gradient, slot))

    def _can_bind(self, bucket: Bucket) -> bool:
        return bucket.dtype == bucket.grad_dtype and not self._reduction.scatters and self._reduction.is_open(bucket)

    def _bind(self, slot: BucketParam) -> None:
        view = slot.param.grad = self._reduction.view(slot)
        self._bound[slot] = (view, version_of(view))

    def _unhook(self) -> None:
        self._reduction.call_before_launch(None)
        for handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()

    def _on_gradient(self, slot: BucketParam, param: Tensor) -> None:
        view, version = self._bound.get(slot, (None, 0))
        # The hook also fires when a backward function returns None for the parameter.
        if param.grad is None or (param.grad is view and version_of(param.grad) == version):
            return
        self._collect(slot)
        if slot in self._reduction.filled and self._can_bind(slot.bucket):
            self._bind(slot)
            # The hook comes back for the pass in which the arrival matters.
            self._hooks.pop(slot).remove()
        self._reduction.arrived(slot)

    def _let_go(self, bucket: Bucket) -> None:
        """Autograd must not add into a bucket that is being reduced; what it makes later stays in `.grad`."""
        for slot in bucket.slots:
            self._collect(slot)

    def _note_additions(self, slot: BucketParam) -> None:
        if slot in self._bound:
            view, version = self._bound[slot]
            if version_of(view) != version:
                self._reduction.mark_filled(slot)

    def _collect(self, slot: BucketParam) -> None:
        """Account for whatever is in `.grad`, and leave it None."""
        self._note_additions(slot)
        view, _ = self._bound.pop(slot, (None, 0))
        grad = slot.param.grad
        if grad is None:
            return
        slot.param.grad = None
        if grad is view or not slot.listed:
            return
        if view is not None and grad.requires_grad:
            # With `create_graph`, autograd adds out of place, so this is the sum and not an addend.
            self._reduction.mark_empty(slot)
        self._store(slot, grad)

    def _store(self, slot: BucketParam, grad: Tensor) -> None:
        self._note_additions(slot)
        target, fresh = self._reduction.target(slot)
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

"""Tensors that are made, logged and forgotten, and computed again on demand.

Every operator runs for real, at once, so random generators, errors and branches on values are those of plain
construction. But only the last few storages stay in memory. The others are reduced to a recipe, and computed again
when they are read or kept:

    Deferred tensors --views of--> Cell --> storage, while it is recent or pinned
                                        `-> Recipe --> Call(operator, random state) --> earlier recipes

A cell is pinned, which makes it ordinary memory, once something that we cannot log may write to it.
"""

import copy
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_pp.deferred_init.heap import LARGE, Heap
from lightning_pp.deferred_init.recipes import Argument, Call, Constant, Draws, Operand, Recipe, View, compute, scratch
from lightning_pp.errors import PipelineError
from lightning_pp.tensors import swap
from lightning_pp.tensors.meta_ops import EXPOSES_MEMORY, READS_VALUES, is_pure_view, written_by
from lightning_pp.tensors.placeholder import fill, is_placeholder
from lightning_pp.tensors.storageless import Args, Func, Kwargs, StoragelessTensor, Types
from lightning_pp.utils.torch_compat import (
    DATA_TYPE_CHECK,
    DisableAutocast,
    DisableTorchDispatch,
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    EagerDispatchMode,
    OpOverload,
    storage_id,
    storage_key,
)
from lightning_pp.utils.trees import map_leaves, tensors_in

_SMALL = 1024  # Bytes below which a tensor costs less than its recipe.
_RECENT = 3  # Enough for rejection sampling (values, mask, new draws) to compute nothing twice.
_OVERWRITE = {"bernoulli_", "copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_"}
_UNLOGGABLE = {"set_", "resize_", "resize_as_", "_conj", "_neg_view"}
_PINS = EXPOSES_MEMORY | {"share_memory_", "apply_"}


class Cell:
    """One storage. It has a recipe, or else it is pinned."""

    def __init__(self, log: "Log", nbytes: int, recipe: Recipe | None, storage: UntypedStorage | None) -> None:
        self.log, self.nbytes, self.recipe, self.storage = log, nbytes, recipe, storage
        self.tensors: weakref.WeakValueDictionary[int, Deferred] = weakref.WeakValueDictionary()

    def load(self) -> UntypedStorage:
        if self.storage is None:
            assert self.recipe is not None
            self.storage = compute(self.recipe)
        storage = self.storage
        self.log.touch(self)
        return storage

    def rewrite(self, storage: UntypedStorage, recipe: Recipe) -> None:
        self.storage, self.recipe, self.nbytes = storage, recipe, storage.nbytes()
        self.log.touch(self)

    def pin(self) -> UntypedStorage:
        self.storage, self.recipe = self.load(), None
        return self.storage

    def wrap(self, view: View) -> "Deferred":
        made = Deferred.make(view.shape, view.dtype, torch.device("cpu"), view.stride, view.offset)
        self.adopt(made)
        return made

    def adopt(self, tensor: "Deferred") -> None:
        tensor._pp_cell = self
        self.tensors[id(tensor)] = self.log.tensors[id(tensor)] = tensor

    def realize(self) -> None:
        """Make its tensors plain ones. Those with a gradient function would lose it, and work as they are."""
        with self.log.working():
            storage = self.pin()
            for tensor in list(self.tensors.values()):
                if is_deferred(tensor) and tensor._pp_cell is self and tensor.is_leaf:
                    fill(tensor, View.of(tensor).on(storage))


class Deferred(StoragelessTensor):
    """A CPU tensor whose values are computed whenever they are needed."""

    _pp_cell: Cell

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Deferred(size={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._pp_cell.realize()
        return (plain_view(self, Cell.pin) if is_deferred(self) else self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.detach().clone(), self.requires_grad)
        if not self.is_leaf:
            raise RuntimeError("Only tensors that are graph leaves support the deepcopy protocol.")
        cell = self._pp_cell
        if cell.recipe is None:
            twin = copy.deepcopy(plain_view(self, Cell.pin), memo)
        else:
            twin = memo.setdefault(id(cell), Cell(cell.log, cell.nbytes, cell.recipe, None)).wrap(View.of(self))
        twin.__dict__.update(copy.deepcopy(swap.user_attributes(self), memo))
        return twin.requires_grad_(self.requires_grad)

    @classmethod
    def __torch_function__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == DATA_TYPE_CHECK:
            return not any(t.is_meta for t in args)
        if any(kind is not Deferred and kind is not Tensor for kind in types):
            # The other subclass has its own rules, and they are made for plain tensors.
            for tensor in tensors_in((args, kwargs)):
                if isinstance(tensor, Deferred):
                    tensor._pp_cell.realize()
            return NotImplemented
        with DisableTorchFunctionSubclass():
            if name in READS_VALUES or (name == "__format__" and args[0].dim() == 0):
                return func(plain_view(args[0], Cell.load), *args[1:])
            if name not in _PINS:
                return func(*args, **kwargs)
            return func(*(plain_view(a, Cell.pin) if is_deferred(a) else a for a in args), **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return cls.first_in(args, kwargs)._pp_cell.log.run(func, args, kwargs or {})


class Log(EagerDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        swap.watch_data_assignments()
        self.closed = False
        self.heap = Heap()
        self.tensors: weakref.WeakValueDictionary[int, Deferred] = weakref.WeakValueDictionary()
        self._recent: list[weakref.ref[Cell]] = []
        self._constants: dict[int, weakref.WeakSet[Constant]] = defaultdict(weakref.WeakSet)
        self._lock = threading.RLock()

    def __torch_dispatch__(self, func: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        return self.run(func, args, kwargs or {})

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._lock, swap.unobserved(), DisableTorchDispatch(), DisableAutocast():
            yield

    def close(self) -> None:
        """Log no more operators, and free every storage that can be computed again."""
        self.closed = True
        swap.retire(None)
        self.touch(None, keep=0)

    def touch(self, cell: Cell | None, keep: int = _RECENT) -> None:
        """Note that `cell` was used, and free all but the last `keep` storages that have a recipe."""
        cells = [c for c in (ref() for ref in self._recent) if c is not cell]
        recent = [c for c in (cell, *cells) if c is not None and c.recipe is not None]
        for stale in recent[keep:]:
            stale.storage = None
        self._recent = [weakref.ref(c) for c in recent[:keep]]

    def run(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        with self._lock, DisableTorchFunction():
            inputs = tensors_in((args, kwargs))
            written = written_by(func, args, kwargs)
            for target in written:
                self._before_write(target)
            # With only real inputs a recipe would hold as much memory as it frees.
            if not any(map(is_deferred, inputs)) and not all(map(_is_meta, inputs)):
                return func(*args, **kwargs)
            if any(map(is_placeholder, inputs)) and any(map(is_deferred, written)):
                raise PipelineError(
                    "A new tensor in `configure_model` is computed from a weight that lives on another rank. "
                    "Build the whole model in the first call of `configure_model`."
                )
            loggable = func.overloadpacket.__name__ not in _UNLOGGABLE and "c10d" not in func.namespace
            if not loggable or not all(map(_is_ordinary, inputs)) or (self.closed and not is_pure_view(func)):
                for tensor in filter(is_deferred, inputs):
                    plain_view(tensor, Cell.pin)
            return _Run(self, func, args, kwargs, inputs, written).finish()

    def remaining(self) -> list[Deferred]:
        return [t for t in self.tensors.values() if is_deferred(t)]

    def constant(self, tensor: Tensor, written: bool) -> Constant:
        constant = Constant(tensor, written=written)
        if written or tensor.nbytes < _SMALL:
            constant.copy()
        else:
            self._constants[storage_id(tensor)].add(constant)
        return constant

    def _before_write(self, target: Tensor) -> None:
        if not isinstance(target, Deferred):
            key = storage_id(target)
        else:
            key = 0 if target._pp_cell.storage is None else storage_key(target._pp_cell.storage)
        for constant in self._constants.pop(key, ()):
            constant.copy()


class _Run:
    """One operator, run on real memory and logged."""

    def __init__(
        self, log: Log, func: OpOverload, args: Args, kwargs: Kwargs, inputs: list[Tensor], written: list[Tensor]
    ) -> None:
        self.log, self.func, self.args, self.kwargs, self.written = log, func, args, kwargs, written
        deferred = [t for t in inputs if isinstance(t, Deferred)]
        read = {t._pp_cell for t in (deferred[1:] if _ignores_first_values(func, args) else deferred)}
        self.storages = {
            cell: cell.load() if cell in read or cell.recipe is None else cell.storage or scratch(cell.nbytes)
            for cell in dict.fromkeys(t._pp_cell for t in deferred)
        }
        self.cells = [cell for cell in self.storages if cell.recipe is not None]
        changed = {t._pp_cell for t in written if isinstance(t, Deferred)} if not is_pure_view(func) else set()
        self.operands = [Operand(c.recipe if c in read else None, c.nbytes, c in changed) for c in self.cells]
        self.plain = {id(t): View.of(t).on(self.storages[t._pp_cell]) for t in deferred}
        self.originals = {id(self.plain.get(id(t), t)): t for t in written}
        self.logged = not log.closed and not is_pure_view(func) and (bool(self.cells) or all(map(_is_meta, inputs)))

    def finish(self) -> Any:
        call = self._describe() if self.logged else None
        args, kwargs = map_leaves((self.args, self.kwargs), Tensor, self._unwrap)
        result = self.func(*args, **kwargs)
        if call is not None:
            call.finish()
            for position, (cell, operand) in enumerate(zip(self.cells, self.operands, strict=True)):
                if operand.written:
                    cell.rewrite(self.storages[cell], Recipe(call, position))
        cells = {storage_key(storage): cell for cell, storage in self.storages.items()}
        real = {storage_id(t) for t in tensors_in((self.args, self.kwargs)) if not is_deferred(t)}
        for target in self.written:
            if isinstance(target, Deferred):
                self._follow(target, self.plain[id(target)], cells)
        positions = itertools.count(len(self.cells))

        def wrap(leaf: Tensor) -> Tensor:
            if leaf.layout != torch.strided:
                return self.originals.get(id(leaf), leaf)
            position, key = next(positions), storage_id(leaf)
            if id(leaf) in self.originals or not _is_ordinary(leaf) or not leaf.is_cpu or key in real:
                return self.originals.get(id(leaf), leaf)
            if key not in cells:
                storage = leaf.untyped_storage()
                if call is None or storage.nbytes() < _SMALL:
                    return leaf
                if storage.nbytes() >= LARGE:
                    self.log.heap.bypass(True)
                cells[key] = Cell(self.log, storage.nbytes(), Recipe(call, position), storage)
                self.log.touch(cells[key])
            return cells[key].wrap(View.of(leaf))

        if not self.func.is_view or not is_deferred(self.args[0]):
            return map_leaves(result, Tensor, wrap)
        # autograd shares a version counter between a view and its base, so both must be of the same kind.
        with torch.inference_mode(self.args[0].is_inference()):
            return map_leaves(result, Tensor, wrap)

    def _unwrap(self, leaf: Tensor) -> Tensor:
        return self.plain[id(leaf)] if is_deferred(leaf) else leaf

    def _describe(self) -> Call:
        def describe(leaf: Any) -> Argument | Tensor | Constant | Draws:
            if isinstance(leaf, Deferred) and leaf._pp_cell in self.cells:
                return Argument(self.cells.index(leaf._pp_cell), View.of(leaf))
            if isinstance(leaf, Tensor) and leaf.is_meta:
                return leaf.detach()
            if isinstance(leaf, Tensor):
                return self.log.constant(self._unwrap(leaf), written=any(leaf is t for t in self.written))
            return Draws(leaf.device, leaf.get_state())

        args, kwargs = map_leaves((self.args, self.kwargs), (Tensor, torch.Generator), describe)
        return Call(self.func, args, kwargs, self.operands, torch.get_default_dtype(), torch.get_rng_state())

    def _follow(self, target: Deferred, plain: Tensor, cells: dict[int, Cell]) -> None:
        """Repeat on `target` what the operator did to the shape or the storage of `plain`."""
        storage = plain.untyped_storage()
        cell = cells.get(storage_key(storage)) or Cell(self.log, storage.nbytes(), None, storage)
        if cell is not target._pp_cell or View.of(plain) != View.of(target):
            with torch.inference_mode(target.is_inference()):
                target.data = cell.wrap(View.of(plain))
            cell.adopt(target)


def is_deferred(tensor: object) -> bool:
    return isinstance(tensor, Deferred)


def plain_view(tensor: Any, get: Callable[[Cell], UntypedStorage]) -> Tensor:
    with tensor._pp_cell.log.working():
        return View.of(tensor).on(get(tensor._pp_cell))


def _is_meta(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_meta and tensor.layout == torch.strided


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether a storage and a `View` say all there is to say about it."""
    if is_deferred(tensor):
        return True
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor.is_meta
    return tensor.layout == torch.strided and not special and swap.real_class(tensor) is type(tensor)


def _ignores_first_values(func: OpOverload, args: Args) -> bool:
    if func.namespace != "aten" or not args or not isinstance(first := args[0], Deferred):
        return False
    name = func.overloadpacket.__name__
    if name in _OVERWRITE:
        return first.is_contiguous() and first.nbytes == first._pp_cell.nbytes
    return is_pure_view(func) or name.endswith("_like") or name.startswith("new_")


def _assign_data(target: Tensor, value: Tensor) -> None:
    if is_placeholder(target) or is_placeholder(value):
        return
    if isinstance(target, Deferred) and isinstance(value, Deferred):
        value._pp_cell.adopt(target)
    elif isinstance(target, Deferred):
        with target._pp_cell.log.working():
            donor = swap.alias(value)
            swap.unmask(target, donor)
            swap.retire(donor)
    elif isinstance(value, Deferred):
        cell = value._pp_cell
        with cell.log.working():
            if type(target) in (Tensor, nn.Parameter) and not cell.log.closed:
                donor = cell.wrap(View.of(value))
                swap.disguise(target, donor)
                cell.adopt(target)  # type: ignore[arg-type]
            else:
                donor = plain_view(value, Cell.pin)
                swap.swap_parameter(target, donor, type(target))
            swap.retire(donor)


swap.on_data_assignment(_assign_data)

"""Build a model that is never whole in memory, with the initial values of plain construction. See `oplog` for how."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_pp.deferred_init.oplog import Cell, Deferred, Log, is_deferred, plain_view
from lightning_pp.errors import PipelineError
from lightning_pp.tensors.swap import instances
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.torch_compat import BUFFERS, MAKE_SUBCLASS


class DeferredInit:
    """Inside this context modules are built without keeping their weights. Then `materialize` those that are wanted."""

    def __init__(self) -> None:
        self._log = Log()
        self._exits = ExitStack()

    def __enter__(self) -> "DeferredInit":
        self._exits.enter_context(_real_data_for_subclasses())
        self._exits.enter_context(self._log)
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._exits.close()
        if kind is not None:
            self._log.heap.bypass(False)

    def materialize(self, keep: Iterable[Tensor]) -> None:
        """Make real, in place, the tensors in `keep` and all that are neither a parameter nor a buffer.

        The rest hold no memory until they are dropped or first used.
        """
        log = self._log
        kept = dict.fromkeys(t._pp_cell for t in keep if isinstance(t, Deferred))
        log.close()
        try:
            for cell in kept:
                cell.realize()
            if not all(isinstance(t, nn.Parameter) for t in log.remaining()):
                _realize_attributes(log)
        finally:
            log.heap.bypass(False)

    @contextmanager
    def realizing(self) -> Iterator[None]:
        """Around work that makes the rest real and frees them, one by one."""
        self._log.heap.bypass(True)
        try:
            yield
            gc.collect()  # The recipes.
        finally:
            self._log.heap.bypass(False)


def _realize_attributes(log: Log) -> None:
    buffers = {id(t) for module in instances(nn.Module) for t in module.__dict__.get(BUFFERS, {}).values()}
    weights = {t._pp_cell for t in log.remaining() if isinstance(t, nn.Parameter) or id(t) in buffers}

    def attributes() -> list[Cell]:
        return list(dict.fromkeys(t._pp_cell for t in log.remaining() if t.is_leaf and t._pp_cell not in weights))

    if attributes():
        gc.collect()  # A discarded state dict would otherwise come back whole.
    for cell in attributes():
        cell.realize()
    for tensor in log.remaining():
        if not tensor.is_leaf:
            tensor.register_hook(_refuse_backward)


def _refuse_backward(gradient: Tensor) -> None:
    raise PipelineError(
        "A tensor that was computed from a weight in `configure_model` cannot pass its gradient on to that weight. "
        "Compute it in `forward`, or `.detach()` it."
    )


def _real_data_for_subclasses() -> Patches:
    """A user's subclass of `Parameter` or `Tensor` cannot be made from a deferred tensor, so that one becomes real."""
    new, make = nn.Parameter.__new__, getattr(Tensor, MAKE_SUBCLASS)

    def real(data: Any) -> Any:
        return plain_view(data, Cell.pin) if is_deferred(data) else data

    def new_parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        return new(cls, data if cls is nn.Parameter else real(data), requires_grad)

    def make_subclass(cls: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        return make(cls, real(data), *args, **kwargs)

    patches = Patches().set(Patch.TENSOR_SUBCLASSES, nn.Parameter, "__new__", staticmethod(new_parameter))
    return patches.set(Patch.TENSOR_SUBCLASSES, Tensor, MAKE_SUBCLASS, staticmethod(make_subclass))

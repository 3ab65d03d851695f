"""A stand-in for the device channel that keeps NCCL's rules, between processes.

Calls never block the host. Each group has a stream, a thread that runs its operations in order; tags are ignored; a
send occupies its stream until the peer's stream reaches the receive, and only then is its buffer read. Sizes
must match.

An operation also waits for what the compute stream was told to wait for before it was issued, and `wait()` only adds
to that. CPU kernels cannot be queued, so for a receive the host stands for the compute stream and does wait: the
strictest case, that of a step which calls `.item()` on all it gets.
"""

import threading
from datetime import timedelta
from queue import SimpleQueue

import torch

from lightning_pp.distributed import p2p

_READY, _SIZE, _DATA = range(3)


class RuleError(Exception):
    """What NCCL would answer with a hang or with corrupt data."""


class Device:
    def __init__(self, patience=40.0):
        self.patience = timedelta(seconds=patience)
        self.awaited = []  # By the compute stream.
        self.issued = []

    def finish(self, works):
        for work in works:
            work.done.wait()  # Every operation has a time limit.
            if work.error is not None:
                raise work.error

    def synchronize(self):
        self.finish(self.issued)


class Work:
    def __init__(self, device, kind, tensor):
        self.device, self.kind, self.tensor = device, kind, tensor
        device.awaited = self.after = [work for work in device.awaited if not work.done.is_set() or work.error]
        self.done, self.error = threading.Event(), None
        device.issued.append(self)

    def wait(self):
        self.device.awaited = [*self.device.awaited, self]
        if self.kind == "receive":
            self.device.finish(self.device.awaited)


class Group:
    """Two ranks. `carrier` is a gloo group of theirs that nothing else uses."""

    def __init__(self, device, carrier):
        self._device, self._carrier, self._peer = device, carrier, 1 - carrier.rank()
        self._stream = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, tensors, peer, tag):
        return self._issue("send", tensors, peer)

    def recv(self, tensors, peer, tag):
        tensors[0].view(torch.uint8).fill_(0xFF)  # NaNs, for whoever reads too early.
        return self._issue("receive", tensors, peer)

    def _issue(self, kind, tensors, peer):
        (tensor,) = tensors
        assert peer == self._peer and tensor.is_contiguous() and tensor.numel()
        self._stream.put(work := Work(self._device, kind, tensor))
        return work

    def _serve(self):
        error = None
        while True:
            work = self._stream.get()
            try:
                if error is None:
                    self._device.finish(work.after)
                    self._match(work.kind, work.tensor)
            except RuleError as caught:
                error = caught
            except RuntimeError as caught:
                error = RuleError(f"deadlock: a {work.kind} was never matched ({caught})")
            work.error, work.tensor, work.after = error, None, ()
            work.done.set()

    def _match(self, kind, tensor):
        carrier, peer, patience = self._carrier, self._peer, self._device.patience
        mine, theirs = (_READY, _SIZE) if kind == "receive" else (_SIZE, _READY)
        size, other = torch.tensor([tensor.nbytes]), torch.tensor([0])
        for work in [carrier.recv([other], peer, theirs), carrier.send([size], peer, mine)]:
            work.wait(patience)
        if size != other:
            raise RuleError(f"mismatch: a {kind} of {int(size)} bytes met one of {int(other)}")
        (carrier.recv if kind == "receive" else carrier.send)([tensor], peer, _DATA).wait(patience)


def connect(mesh, device):
    """The package's own links, with stand-ins where it would make NCCL groups."""

    def new_group(members):
        carrier = mesh.new_group(members)
        return None if carrier is None else Group(device, carrier)

    return p2p.connect_ranks(mesh, new_group)

"""Whole programs from seeds: a model, its hooks, an optimizer and a layout. Each is compared with plain PyTorch."""

import contextlib
import dataclasses
import random
import traceback
import types
from typing import NamedTuple

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from lightning_pp import PipelineError, UnsupportedError
from tests.programs.traits import SEPARABLE, TRAITS, WIDTH, Code, Spot
from tests.utils.harness import launch
from tests.utils.training import loader, make_trainer

# A large `eps` keeps the adaptive ones from magnifying the rounding of a gradient that is zero in exact arithmetic.
OPTIMIZERS = {
    "SGD": {"lr": 0.05},
    "SGD with momentum": {"lr": 0.03, "momentum": 0.9, "weight_decay": 0.01},
    "Adam": {"lr": 0.01, "eps": 1e-3},
    "AdamW": {"lr": 0.01, "eps": 1e-3, "amsgrad": True},
    "Adagrad": {"lr": 0.03, "eps": 1e-2},
    "RMSprop": {"lr": 0.003, "eps": 1e-2, "momentum": 0.5},
    "NAdam": {"lr": 0.01, "eps": 1e-3},
}
# (pipeline ranks, replicas): the weight of its draw. Small worlds cost least.
LAYOUTS = {(2, 1): 24, (1, 2): 3, (3, 1): 2, (2, 2): 2}
CHOICES = {
    "schedule": ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"],
    "sharding_stage": [0, 2],
    "sharding_layout": ["parameter", "flat"],
    "activation_checkpointing": [True],
    "release_grads": [True],
    "offload_optimizer": [True],
}
LIMIT = 60


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    layout: tuple[int, int]
    depth: int
    rows: tuple[int, ...]  # Of each batch.
    optimizer: str
    traits: dict[str, Spot]
    options: dict[str, object]
    flags: dict[str, object]

    def __str__(self):
        traits = [f"{name}({spot.early}, {spot.late}, from {spot.start})" for name, spot in self.traits.items()]
        settings = [f"{name}={value!r}" for name, value in {**self.options, **self.flags}.items()]
        head = f"seed {self.seed}: {self.layout[0]} stage(s) x {self.layout[1]}, {self.depth} blocks, {self.optimizer}"
        return "; ".join(filter(None, [head, ", ".join(traits), ", ".join(settings)]))

    def simpler(self):
        """The programs that lack one trait, option or flag."""
        for name in ("traits", "options", "flags"):
            for key in (chosen := getattr(self, name)):
                yield dataclasses.replace(self, **{name: {k: v for k, v in chosen.items() if k != key}})


def generate(seed):
    draw = random.Random(seed)
    (layout,) = draw.choices(list(LAYOUTS), list(LAYOUTS.values()))
    depth, steps = draw.randint(2, 3) + layout[0], draw.choice([3, 3, 3, 4, 4, 4, 6, 11])
    traits = {}
    for name in draw.sample(sorted(TRAITS), draw.randint(1, 4)):
        traits[name] = Spot(*sorted(draw.sample(range(depth), 2)), draw.choice([0, draw.randrange(1, steps)]))
    options = {name: draw.choice(values) for name, values in CHOICES.items() if draw.random() < 0.25}
    if layout[0] == 1:
        options.pop("schedule", None)
    if options.get("sharding_stage") == 0:
        options.pop("sharding_layout", None)
    if "checkpointed" in traits and not SEPARABLE.issuperset(traits):
        # torch's checkpoint recomputes a stateful block from its later state, so its gradient is no reference.
        options.pop("activation_checkpointing", None)
    if SEPARABLE.issuperset(traits) and draw.random() < 0.4:
        options["num_microbatches"] = draw.randint(1, 3)
    flags = {"accumulate_grad_batches": 2} if draw.random() < 0.25 else {}
    if draw.random() < 0.15:
        flags["gradient_clip_val"] = 0.3
    rows = (4,) * (steps - 1) + (draw.choice([4, 3]),)
    return Program(seed, layout, depth, rows, draw.choice(sorted(OPTIMIZERS)), traits, options, flags)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.inner, self.begun = (), ()

    def forward(self, x, context=None):
        hidden = self.linear(x)
        for index in self.begun:
            hidden = self.inner[index][1](self, hidden, context)
        return x + hidden.tanh()


class Model(pl.LightningModule):
    """`at` is the index of the batch, and `kept` has results other than the state dict."""

    def __init__(self, program):
        super().__init__()
        torch.manual_seed(program.seed)
        self.blocks = nn.ModuleList(Block() for _ in range(program.depth))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.optimizer_name, self.plain_optimizers, self.left_out = program.optimizer, None, ()
        self.code, self.kept, self.at = Code(), {}, 0
        for name, spot in program.traits.items():
            TRAITS[name](self, spot)
        self.begin(0)
        # A hook that is there changes what the strategy may do, so the model has only those that it needs.
        for hook in ("on_train_start", "on_before_optimizer_step", "on_train_batch_end"):
            if actions := getattr(self.code, hook):
                setattr(self, hook, lambda *_, actions=actions: [action() for action in actions] and None)
        late = any(spot.start for spot in program.traits.values())
        if late or self.code.on_train_batch_start or self.code.on_train_batch_end or "dropped_block" in program.traits:
            self.on_train_batch_start = lambda batch, index: self.start_batch(index)

    def begin(self, index):
        self.at = index
        for block in self.blocks:
            block.begun = tuple(i for i, (start, _) in enumerate(block.inner) if index >= start)

    def start_batch(self, index):
        self.begin(index)
        for action in self.code.on_train_batch_start:
            action()

    def current_optimizers(self):
        return self.plain_optimizers or self.trainer.optimizers

    def use_optimizer(self, optimizer):
        if self.plain_optimizers:
            self.plain_optimizers = [optimizer]
        else:
            self.trainer.optimizers = [optimizer]

    def call(self, index, x, context):
        arguments = (x, context) if self.code.passes_context else (x,)
        call = self.code.calls.get(index)
        return call(self.blocks[index], *arguments) if call else self.blocks[index](*arguments)

    def training_step(self, batch, batch_idx):
        x, target = batch
        context = types.SimpleNamespace(outputs=[], items=[], total=0.0)
        for change in self.code.inputs:
            x = change(x, context)
        for index in range(len(self.blocks)):
            x = self.call(index, x, context)
            for change in self.code.between:
                x = change(index, x, context)
            context.outputs.append(x)
        output = self.head(x)
        terms = [term(output, target, context) for term in self.code.terms]
        return sum((term for term in terms if term is not None), F.mse_loss(output, target))

    def configure_optimizers(self):
        parameters = [parameter for name, parameter in self.named_parameters() if name not in self.left_out]
        return getattr(torch.optim, self.optimizer_name.split()[0])(parameters, **OPTIMIZERS[self.optimizer_name])

    def results(self):
        found = dict(self.state_dict())
        found.update({name: getattr(value, "weight", value) for name, value in self.kept.items()})
        return {name: value.detach().clone() for name, value in found.items()}


def batches(program, replica):
    generator = torch.Generator().manual_seed(program.seed * 8 + replica)
    return [tuple(torch.randn(2, rows, WIDTH, generator=generator)) for rows in program.rows]


def train_plainly(program):
    """One model for each replica, with DDP's rules: the mean of the gradients, and the first one's buffers after it."""
    models = [Model(program) for _ in range(program.layout[1])]
    data = [batches(program, replica) for replica in range(len(models))]
    window = program.flags.get("accumulate_grad_batches", 1)
    for model in models:
        model.plain_optimizers = [model.configure_optimizers()]
        model.on_train_start()
    for index in range(len(program.rows)):
        for model, own in zip(models, data, strict=True):
            model.on_train_batch_start(own[index], index)
            for buffer, first in zip(model.buffers(), models[0].buffers(), strict=True) if index % window == 0 else ():
                buffer.data.copy_(first)
        for model, own in zip(models, data, strict=True):
            loss = model.training_step(own[index], index)
            if index % window == 0:
                model.plain_optimizers[0].zero_grad()
            (loss / window).backward()
        if (index + 1) % window == 0 or index + 1 == len(program.rows):
            _update(models, program.flags.get("gradient_clip_val"))
        for model in models:
            model.on_train_batch_end(None, None, index)
    return [model.results() for model in models]


def _update(models, clip):
    for copies in zip(*(model.parameters() for model in models), strict=True):
        if gradients := [parameter.grad for parameter in copies if parameter.grad is not None]:
            for parameter in copies:
                parameter.grad = sum(gradients) / len(models)
    for model in models:
        (optimizer,) = model.plain_optimizers
        model.on_before_optimizer_step(optimizer)
        if clip:
            nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], clip)
        optimizer.step()


class Outcome(NamedTuple):
    kind: str  # "equal", "refused" or "wrong"; or "invalid", if plain PyTorch cannot run the program.
    detail: str = ""


def _train(program, stock):
    """This rank's results, or its `Outcome` if it has failed, or None if it has only heard of a failure."""
    size, model = 1 if stock else program.layout[0], Model(program)
    options = {"pipeline_parallel_size": size, "timeout": LIMIT / 2, **program.options}
    strategy = {"strategy": "ddp_find_unused_parameters_true"} if stock else {}
    trainer = make_trainer(options, **program.flags, **strategy)
    try:
        trainer.fit(model, loader(batches(program, dist.get_rank() // size)))
        with contextlib.nullcontext() if stock else trainer.strategy.full_weights():
            return model.results()
    except Exception as error:
        if "failed first" in str(error).partition("\n")[0]:
            return None
        clear = type(error) in (UnsupportedError, PipelineError)
        detail = f"{type(error).__name__}: {error}" + ("" if clear else "\n" + traceback.format_exc(-4))
        return Outcome("refused" if clear else "wrong", detail)


def run(program, stock=False):
    """With `stock`, Lightning's DDP runs the program, which checks the reference. (DDP fails on thawed weights.)"""
    try:
        expected = train_plainly(program)
    except RuntimeError as error:
        return Outcome("invalid", str(error))
    size, replicas = 1 if stock else program.layout[0], program.layout[1]
    try:
        found = launch(size * replicas, _train, program, stock, limit=LIMIT)
    except AssertionError as error:
        return Outcome("wrong", str(error))
    if failures := [outcome for outcome in found if isinstance(outcome, Outcome)]:
        return max(failures, key=lambda outcome: outcome.kind == "wrong")
    for rank, actual in enumerate(found):
        wanted = expected[rank // size]
        if actual is None or actual.keys() != wanted.keys():
            return Outcome("wrong", f"rank {rank} has {actual and sorted(actual.keys() ^ wanted.keys())} or lacks them")
        for name, value in wanted.items():
            if not torch.allclose(actual[name], value, rtol=1e-4, atol=1e-5):
                return Outcome("wrong", f"`{name}` is off by {(actual[name] - value).abs().max():.2g} on rank {rank}")
    return Outcome("equal")


def reduce(program, outcome):
    """A program with an outcome of the same kind, from which nothing more can be left out."""
    for simpler in program.simpler():
        if (found := run(simpler)).kind == outcome.kind:
            return reduce(simpler, found)
    return program, outcome

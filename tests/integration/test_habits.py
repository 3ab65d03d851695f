"""Modules written as their users write them, against plain PyTorch or stock Lightning."""

import copy
import importlib.util
import sys
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import lightning.pytorch as pl
import peft
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning, EMAWeightAveraging, ModelSummary
from lightning.pytorch.utilities.model_summary import summarize
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_pp import PipelineError
from lightning_pp.tensors.placeholder import is_placeholder
from tests.utils.harness import launch
from tests.utils.models import Pretrained, Residual, Stack, Trained, gpt2, llama, regression, t5, text
from tests.utils.training import QUIET, assert_same, check_parity, fit, loader, make_trainer, reference, weights

TWO = {"pipeline_parallel_size": 2}


def lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return Pretrained(peft.get_peft_model(llama().model, config))


class Preference(Pretrained):
    """The reference model is the policy with its adapters switched off."""

    def __init__(self):
        super().__init__(lora().model)

    def training_step(self, batch, batch_idx):
        with torch.no_grad(), self.model.disable_adapter():
            baseline = self.model(**batch).loss
        return -F.logsigmoid(baseline - self.model(**batch).loss)


def checkpointing(reentrant):
    module = llama()
    module.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return module


class Timm(Trained):
    def __init__(self, name, **sizes):
        super().__init__()
        if importlib.util.find_spec("torchvision") is None:  # timm imports it, but its models do not use it.
            for module in [
                "",
                ".ops",
                ".ops.misc",
                ".models",
                ".models.feature_extraction",
                ".transforms",
                ".datasets",
            ]:
                sys.modules[f"torchvision{module}"] = MagicMock(__path__=[], FrozenBatchNorm2d=type("Frozen", (), {}))
            sys.modules["torchvision.transforms.functional"] = MagicMock()
        import timm

        self.net = timm.create_model(name, num_classes=3, **sizes)
        sys.modules["torchvision"].__spec__ = importlib.util.spec_from_loader("torchvision", None)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])


def images(count=3):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(4, 3, 32, 32, generator=generator), torch.arange(4) % 3) for _ in range(count)]


class NoList(Trained):
    def __init__(self):
        super().__init__()
        self.embed, self.recurrent, self.head = nn.Linear(8, 8), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 2)

    def training_step(self, batch, batch_idx):
        _, (hidden, _) = self.recurrent(self.embed(batch[0]).view(-1, 2, 4))
        return F.mse_loss(self.head(hidden[0]), batch[1])


class Reused(Stack):
    def __init__(self):
        super().__init__(depth=1)
        self.layers = nn.ModuleList([self.layers[0]] * 4)


class Encoder(Trained):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True), 4)
        self.head = nn.Linear(8, 2)

    def training_step(self, batch, batch_idx):
        x = batch[0].view(-1, 2, 4).to(next(self.parameters()).device, self.head.weight.dtype)
        return F.mse_loss(
            self.head(self.encoder(x, nn.Transformer.generate_square_subsequent_mask(2)).flatten(1)), batch[1]
        )


class Direct(Stack):
    def training_step(self, batch, batch_idx):
        x = self.first.forward(batch[0])
        for layer in self.layers:
            x = layer.forward(x) + layer.norm(x)
        return F.mse_loss(self.head.forward(x), batch[1])


class TwoViews(Stack):
    def training_step(self, batch, batch_idx):
        first, second = self(batch[0]), self(batch[0].flip(1))
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))


class Teacher(Trained):
    """A frozen copy gives the targets and follows the student, as in BYOL or DINO."""

    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(*(Residual() for _ in range(4)))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            target = self.teacher(batch[0].flip(1))
        return F.mse_loss(self.student(batch[0]), target)

    def on_train_batch_end(self, *_):
        for student, teacher in zip(self.student.parameters(), self.teacher.parameters(), strict=True):
            teacher.data = teacher.data * 0.5 + student.data * 0.5


def compiled_blocks():
    model = Stack()
    model.layers[0].compile(backend="aot_eager")
    model.layers[1].forward = torch.compile(model.layers[1].forward, backend="aot_eager")
    model.layers[3] = torch.compile(model.layers[3], backend="aot_eager")
    return model


HABITS = {
    "lora": (lora, text),
    "lora_reference_pass": (Preference, text),
    "transformers_checkpointing": (partial(checkpointing, False), text),
    "transformers_reentrant_checkpointing": (partial(checkpointing, True), text),
    "no_module_list": (NoList, regression),
    "one_layer_reused": (Reused, regression),
    "transformer_encoder": (Encoder, regression),
    "forward_called_directly": (Direct, regression),
    "two_views": (TwoViews, regression),
    "compiled_blocks": (compiled_blocks, regression),
}


def parity(make, batches, options=TWO):
    model = check_parity(make, batches, options).lightning_module
    return sum(p.numel() for p in model.parameters() if not is_placeholder(p)) / sum(
        p.numel() for p in model.parameters()
    )


@pytest.mark.parametrize("name", HABITS)
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_habit_equals_plain_pytorch_with_memory_divided(name, schedule):
    make, data = HABITS[name]
    shares = launch(2, parity, make, data(), {**TWO, "schedule": schedule})
    assert sum(shares) < 1.05 and max(shares) < 0.95


def timm_models():
    parity(partial(Timm, "vit_tiny_patch16_224", img_size=32, embed_dim=12, depth=4), images())
    parity(partial(Timm, "convnext_atto", dims=(4, 8, 8, 8), depths=(1, 1, 2, 1), ls_init_value=0.5), images())


@pytest.mark.skipif(importlib.util.find_spec("timm") is None, reason="needs timm")
def test_timm_models():
    launch(2, timm_models)


def run(make, data, ours, callbacks=list, package=pl, **flags):
    """A whole run, under the strategy or on stock Lightning. Returns the weights and the module's `notes`."""
    pl.seed_everything(0, verbose=False)
    model = make()
    model.notes = []
    strategy = "pp_sharding" if ours else "auto"
    flags = {**QUIET, "max_epochs": 3, "use_distributed_sampler": False, "accelerator": "cpu", **flags}
    trainer = package.Trainer(strategy=strategy, devices=dist.get_world_size(), callbacks=callbacks(), **flags)
    trainer.fit(model, *data())
    return weights(trainer) if ours else dict(model.state_dict()), model.notes


def assert_like_stock(make, data, **flags):
    (expected,) = launch(1, run, make, data, False, **flags)
    for actual in launch(2, run, make, data, True, **flags):
        assert_same(actual[0], expected[0])
        torch.testing.assert_close(actual[1], expected[1])
    return expected[1]


def rows():
    return (loader(regression()),)


def test_a_teacher_that_follows_the_student():
    assert_like_stock(Teacher, rows)


class Generating(Pretrained):
    def __init__(self, make):
        super().__init__(make().model)

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def validation_step(self, batch, batch_idx):
        prompt = {name: batch[name][:, :3] for name in ["input_ids", "attention_mask"]}
        self.notes.append(
            self.model.generate(**prompt, max_new_tokens=3 + batch_idx, num_beams=1 + batch_idx, pad_token_id=0)
        )

    def on_train_end(self):
        self.model.eval()
        self.notes.append(self.model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, pad_token_id=0))


def tokens():
    return loader(text(2, masked=False)), loader(text(2, rows=2, masked=False))


@pytest.mark.parametrize("make", [gpt2, llama, t5])
def test_generate_in_validation_and_in_a_hook_gives_the_references_tokens(make):
    assert len(assert_like_stock(partial(Generating, make), tokens, max_epochs=1)) == 5


class Sampling(Stack):
    def __init__(self):
        super().__init__()
        self.example_input_array = torch.zeros(3, 8)

    def on_train_epoch_end(self):
        x = torch.ones(2, 8)
        with torch.no_grad():
            for _ in range(3):
                x = x - self(x).repeat(1, 4)
        self.notes += [x, self.layers[3](x).detach(), summarize(self).out_sizes[0], summarize(self).total_parameters]


def summary():
    return [ModelSummary(max_depth=-1)]


def test_a_sampling_loop_in_a_hook_and_the_model_summary():
    assert_like_stock(Sampling, rows, callbacks=summary, enable_model_summary=True)


class Loading(Stack):
    def on_train_start(self):
        torch.manual_seed(5)
        self.load_state_dict(Stack().state_dict())

    def on_train_batch_end(self, *_):
        self.head.weight.data.clamp_(-0.2, 0.2)


def test_weights_loaded_or_edited_in_a_hook_are_the_ones_trained():
    assert_like_stock(Loading, rows)


class Finetuned(Stack):
    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05, momentum=0.9)


class Thawing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.first, module.layers])

    def finetune_function(self, module, epoch, optimizer):
        if epoch:
            self.unfreeze_and_add_param_group([module.layers, module.first][epoch - 1], optimizer, initial_denom_lr=2)


def thawing():
    return [Thawing()]


def test_groups_added_in_mid_run():
    assert_like_stock(Finetuned, rows, callbacks=thawing)


class Validated(Stack):
    def validation_step(self, batch, batch_idx):
        self.notes.append(self(batch[0]))


class Shadowed(Validated):
    """Latent diffusion's average: shadow buffers, swapped in through `.data` for validation."""

    def __init__(self):
        super().__init__()
        self.shadow = nn.Module()
        for index, parameter in enumerate(list(self.parameters())):
            self.shadow.register_buffer(str(index), parameter.detach().clone())

    def on_train_batch_end(self, *_):
        with torch.no_grad():
            for shadow, parameter in zip(self.shadow.buffers(), self.parameters(), strict=True):
                shadow.sub_(0.3 * (shadow - parameter))

    def on_validation_start(self):
        self.stored = [parameter.clone() for parameter in self.parameters()]
        for shadow, parameter in zip(self.shadow.buffers(), self.parameters(), strict=True):
            parameter.data.copy_(shadow.data)

    def on_validation_end(self):
        for stored, parameter in zip(self.stored, self.parameters(), strict=True):
            parameter.data.copy_(stored.data)


def with_validation():
    return loader(regression()), loader(regression(2, seed=2))


def averaging():
    return [EMAWeightAveraging(decay=0.7)]


def test_an_average_kept_by_the_module():
    assert_like_stock(Shadowed, with_validation)


def test_lightnings_weight_averaging():
    assert_like_stock(Validated, with_validation, callbacks=averaging)


class Stream(IterableDataset):
    def __iter__(self):
        return (row for x, y in regression(3) for row in zip(x, y, strict=True))


def streams():
    return DataLoader(Stream(), batch_size=5), DataLoader(Stream(), batch_size=7)


def test_iterable_datasets():
    assert_like_stock(Validated, streams, accumulate_grad_batches=2)


class Legacy(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Residual(), Residual(), nn.Linear(8, 2))

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.notes.append(self.net(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def legacy(ours):
    flags = {"enable_checkpointing": True, "gradient_clip_val": 0.5, "package": pytorch_lightning}
    result = run(Legacy, with_validation, ours, **flags)
    saved = Legacy.load_from_checkpoint(next(Path("checkpoints").iterdir()))
    assert_same(dict(saved.state_dict()), result[0])
    return result


def test_projects_that_import_pytorch_lightning():
    torch.testing.assert_close(launch(2, legacy, True), launch(1, legacy, False) * 2)


class Gathering(Stack):
    def training_step(self, batch, batch_idx):
        features = self(batch[0])
        everyone = self.all_gather(features, sync_grads=True).flatten(0, 1)
        return (features @ everyone.T).logsumexp(1).mean()


def gathering(size):
    torch.manual_seed(0)
    model = Gathering()
    if size:
        return weights(fit(model, regression(), {"pipeline_parallel_size": size, "num_microbatches": 1}))
    make_trainer(strategy="ddp").fit(model, loader(regression(), dist.get_rank(), 2))
    return dict(model.state_dict())


def test_all_gather_with_gradients_in_a_step():
    assert_same(launch(4, gathering, 2)[3], launch(2, gathering, None)[0])


def export():
    torch.manual_seed(0)
    model = gpt2()
    trainer = fit(model, text(2), {**TWO, "num_microbatches": 2, "timeout": 3})
    with pytest.raises(PipelineError, match=r"model\.transformer\..*full_weights"):
        model.model.save_pretrained(f"half{trainer.global_rank}")
    assert not list(Path().glob("half*/*.safetensors"))
    with trainer.strategy.full_weights():
        if trainer.is_global_zero:
            model.model.save_pretrained("whole")
    assert any(is_placeholder(parameter) for parameter in model.parameters())
    if trainer.is_global_zero:
        torch.manual_seed(0)
        plain = gpt2()
        reference(plain, text(2), 2)
        assert_same(type(plain.model).from_pretrained("whole").state_dict(), plain.model.state_dict())
        with pytest.raises(PipelineError, match="Enter it on every rank"), trainer.strategy.full_weights():
            pass
        with pytest.raises(PipelineError, match="Run it on every rank"):
            model.model(torch.tensor([[1]]))


def test_the_whole_model_after_fit_and_errors_outside_the_context():
    launch(2, export)

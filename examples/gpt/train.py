"""Train a small GPT through LightningCLI, then write text from its checkpoint. Only config.yaml names the strategy.

python examples/gpt/train.py
python examples/gpt/train.py --data.path book.txt --trainer.max_epochs 20
python examples/gpt/train.py --trainer.strategy ddp --trainer.devices 2
"""

import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
from data import Text, TextError
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from model import GPT


class PrintValidationLoss(pl.Callback):
    """The progress bar overwrites its figures, so each validation gets a line of its own."""

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        module.print(f"step {trainer.global_step:4d}: validation loss {trainer.callback_metrics['val_loss']:.3f}")


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("model.context", "data.context")
        parser.add_argument("--resume", type=str | None, help="A checkpoint to go on from.")
        parser.add_argument("--prompt", type=str | None, help="How the sample begins. By default, as the text does.")


def main() -> None:
    # The text is in memory, so loader processes would only take cores from the ranks.
    warnings.filterwarnings("ignore", ".*does not have many workers")
    # Lightning 2.6 uses a name that torch has deprecated, and every rank would say so.
    warnings.filterwarnings("ignore", ".*LeafSpec")
    try:
        cli = CLI(
            GPT,
            Text,
            run=False,
            trainer_defaults={"callbacks": [PrintValidationLoss()]},
            parser_kwargs={"default_config_files": [str(Path(__file__).with_name("config.yaml"))]},
        )
    except TextError as error:
        sys.exit(f"error: {error}")
    trainer = cli.trainer
    trainer.fit(cli.model, cli.datamodule, ckpt_path=cli.config.resume)

    if trainer.is_global_zero and (path := getattr(trainer.checkpoint_callback, "best_model_path", None)):
        # This rank holds one stage's weights. The checkpoint is an ordinary Lightning file with all of them.
        model = GPT.load_from_checkpoint(path, map_location="cpu").eval()
        sys.stdout.reconfigure(errors="replace")  # The terminal's encoding may lack letters of the sample.
        print(f"\nCheckpoint: {path}\nA sample from it:\n")
        print(model.generate(cli.config.prompt or cli.datamodule.opening))


if __name__ == "__main__":
    main()

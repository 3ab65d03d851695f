"""The package's errors. Each message names the cause and the remedy."""


class PipelineError(RuntimeError):
    """Something that would otherwise give a wrong number or a hang."""


class UnsupportedError(PipelineError):
    """The model, optimizer or Trainer uses a feature that cannot be made right under this strategy."""


class CheckpointError(PipelineError):
    """A checkpoint cannot be written, or is damaged, too new, or another model's."""

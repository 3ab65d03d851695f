"""The package's errors. Each message names the cause and the remedy."""


class PipelineError(RuntimeError):
    """Something that would otherwise give a wrong number or a hang."""


class UnsupportedError(PipelineError):
    """The model, optimizer or Trainer uses a feature that cannot be made right under this strategy."""


class CheckpointError(PipelineError):
    """A checkpoint cannot be written, or is damaged, too new, or another model's."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """Scripts catch the `FileNotFoundError` that Lightning raises, in order to start afresh."""


class PeerError(PipelineError):
    """A wait for another rank ended without its answer. The cause, if there is one, is on that rank."""


def add_context(error: BaseException, text: str) -> None:
    """Append a line to an exception's message, keeping its type and traceback."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]}\n{text}",)
    else:
        error.__notes__ = [*getattr(error, "__notes__", []), text]  # type: ignore[attr-defined]

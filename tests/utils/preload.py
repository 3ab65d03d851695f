"""The slow imports, done once in the server from which test workers are forked."""

import gc
import importlib
import os

gc.disable()  # Imports make little garbage, so collecting in between is wasted.
for name in [
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.utils.serialization",
    "lightning_pp",
    "lightning.pytorch.cli",
    "pytest",
    *os.environ.get("TESTS_PRELOAD", "").split(),
]:
    importlib.import_module(name)

gc.freeze()  # Otherwise a collection in a worker walks, and so copies, all that was imported.
gc.enable()

"""Which tensors an operator writes."""

import pytest
import torch

from lightning_pp.tensors.meta_ops import written_by

aten = torch.ops.aten
NORMS = [aten.native_batch_norm, aten._native_batch_norm_legit, aten.cudnn_batch_norm, aten.miopen_batch_norm]


@pytest.mark.parametrize("operator", [norm.default for norm in NORMS] + [aten.native_batch_norm.out], ids=str)
def test_a_normalisation_writes_its_statistics_in_training(operator):
    tensors = [torch.ones(1) for _ in range(5)]
    assert list(map(id, written_by(operator, (*tensors, True, 0.1, 1e-5), {}))) == list(map(id, tensors[3:]))

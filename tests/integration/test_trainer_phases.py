"""One model goes through `test`, `predict` and several fits."""

import pytest
import torch

from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import assert_same, fit, loader, make_trainer, reference, weights

pytestmark = pytest.mark.usefixtures("shared_workers")

TWO = {"pipeline_parallel_size": 2}


class Tested(Stack):
    __test__ = False

    def test_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def phases(second_size):
    batches = regression()
    torch.manual_seed(0)
    model = Tested()
    torch.manual_seed(0)
    plain = Tested()

    def check(trainer):
        (result,) = trainer.test(model, loader(batches), verbose=False)
        expected = sum(plain.training_step(batch, 0).item() for batch in batches) / len(batches)
        assert result["loss"] == pytest.approx(expected, rel=1e-5)
        torch.testing.assert_close(trainer.predict(model, loader(batches)), [plain(x).detach() for x, _ in batches])

    trainer = make_trainer({**TWO, "num_microbatches": 2})
    check(trainer)
    trainer.fit(model, loader(batches))
    reference(plain, batches, 2)
    check(trainer)
    trainer = fit(model, batches, {"pipeline_parallel_size": second_size, "num_microbatches": 2})
    assert_same(weights(trainer), reference(plain, batches, 2, replicas=2 // second_size))
    check(trainer)


@pytest.mark.parametrize("second_size", [2, 1])
def test_test_fit_test_fit(second_size):
    launch(2, phases, second_size)

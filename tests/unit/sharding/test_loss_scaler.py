import torch

from lightning_pp.sharding.loss_scaler import LossScaler


def test_follows_grad_scaler():
    assert LossScaler().state_dict() == torch.amp.GradScaler("cpu").state_dict()
    stock = torch.amp.GradScaler("cpu", init_scale=8.0, growth_factor=4.0, backoff_factor=0.25, growth_interval=2)
    scale = LossScaler()
    scale.load_state_dict(stock.state_dict())
    param = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([param])
    for overflow in [False, True, False, False, False, True, True, False, False]:
        optimizer.zero_grad()
        stock.scale(param * (torch.inf if overflow else 1)).backward()
        stock.step(optimizer)
        stock.update()
        scale.update(overflow)
        assert scale.state_dict() == stock.state_dict()


def test_only_endless_overflow_exhausts_it():
    scale = LossScaler()
    for _ in range(20):
        scale.update(True)
    assert not scale.exhausted
    for _ in range(10):
        scale.update(True)
    assert scale.exhausted
    scale.update(False)
    scale.update(True)
    assert not scale.exhausted

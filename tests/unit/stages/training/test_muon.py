import pytest
import torch

from lexidet.stages.training.muon import Muon


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (16, 16)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0), (torch.float32, 0.05)])
def test_updates_match_torch_muon(shape, dtype, tolerance):
    torch.manual_seed(0)
    initial = torch.randn(shape)
    actual, expected = initial.clone(), initial.clone()
    reference = torch.optim.Muon([expected], 0.01, 0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    muon = Muon([actual], 0.01, 0.05, dtype)
    for scale in (0, 1, 0.01, 100):
        actual.grad = expected.grad = scale * torch.randn(shape)
        muon.step()
        reference.step()
    assert (actual - expected).norm() <= tolerance * (expected - initial).norm()
    assert muon.state[actual]["momentum_buffer"].equal(reference.state[expected]["momentum_buffer"])

"""The compiled kernels, and what stands in for them, against float64."""

import pytest
import torch
from torch.testing import assert_close

from sf_core.models import kernels

pytestmark = pytest.mark.usefixtures("every_kernel_version")

PLAIN = {"elu": lambda x: torch.where(x > 0, x, x.expm1()), "tanh": torch.tanh}
LAYOUTS = {
    "dense": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3),
    "with gaps": lambda x: x[:, ::2, 1:],
    "repeated": lambda x: x[:1].expand(3, -1, -1, -1),
    "empty": lambda x: x[:0],
}


def slack(name):
    """Where PyTorch 2.7 does the work, its ELU is exp(x) - 1, which loses the small values."""
    return 1e-7 * (name == "elu" and kernels.LIBRARY is None and torch.__version__ < "2.8")


@pytest.mark.parametrize("name", PLAIN)
def test_activations_are_right_to_the_last_bits_at_every_magnitude(name):
    sizes = torch.logspace(-30, 30, 20_001)
    x = torch.cat([sizes, -sizes, 4 * torch.randn(20_000), torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
    assert_close(
        kernels.activate(name, x), PLAIN[name](x.double()).float(), rtol=5e-7, atol=slack(name), equal_nan=True
    )


@pytest.mark.parametrize("name", PLAIN)
def test_every_bfloat16_is_activated_to_within_its_rounding(name):
    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    assert_close(
        kernels.activate(name, x).double(),
        PLAIN[name](x.double()),
        rtol=2**-8,
        atol=1e-37 + slack(name),
        equal_nan=True,
    )


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_and_gradients_hold_for_any_memory_layout(name, layout):
    x = LAYOUTS[layout](torch.randn(3, 5, 7, 11)).requires_grad_()
    direction = torch.randn(x.shape)
    ours, plain = kernels.activate(name, x), PLAIN[name](x)
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(output, x, direction) for output in (ours, plain)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("limit", [5.0, torch.inf])
@pytest.mark.parametrize("step", [1, 2])
def test_bytes_are_normalised(dtype, limit, step):
    batch = torch.randint(0, 256, (6, 7, 19), dtype=torch.uint8)[::step]
    shift, scale = 255 * torch.rand(7, 19), 0.1 * torch.rand(7, 19)
    plain = ((batch.double() - shift) * scale).clamp(-limit, limit)
    assert_close(kernels.normalize(batch, shift, scale, limit, dtype), plain.to(dtype))


@pytest.mark.parametrize("rows", [2, 300, kernels.MOST_SUMMED_ROWS, 40_000])
def test_sums_of_bytes_do_not_overflow(rows):
    batch = torch.randint(0, 256, (rows, 19), dtype=torch.uint8)
    batch[:, 0], batch[0, 0] = 255, 0
    deviations = batch.double() - batch[0]
    sums = [each.double() for each in kernels.deviation_sums(batch, batch[0])]
    assert_close(sums, [deviations.sum(0), deviations.square().sum(0)], rtol=1e-5, atol=0)

import pytest
import torch
from torch.nn import functional as F

from pipetrain.models.layers.attention import SelfAttention
from pipetrain.runtime.context import Context
from tests.tiny import make_job, model_config


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_half_precision_holds_a_logit_that_fits_only_once_it_is_scaled(dropout, causal):
    config = model_config(1, attention_dropout=dropout, encoder_embed_dim=128)
    layer = make_job(config).make_blocks()[1].build()
    attention = next(part for part in layer.modules() if isinstance(part, SelfAttention))
    query = torch.full((1, 2, 3, 64), 33.5, requires_grad=True)  # 64 * 33.5**2 / 8 is 8,978.
    key = query.detach() * torch.tensor([1.0, 0.5, -1.0])[:, None]
    value = torch.randn(1, 2, 3, 64, generator=torch.Generator().manual_seed(0))
    found, expected = (
        attention._attend(Context(), query.to(kind), key.to(kind), value.to(kind), causal=causal)
        for kind in (torch.float16, torch.float32)
    )
    torch.testing.assert_close(found.float(), expected, rtol=1e-3, atol=1e-3)
    F.mse_loss(found.float(), value.transpose(1, 2)).backward()
    assert expected.any() and query.grad.isfinite().all()

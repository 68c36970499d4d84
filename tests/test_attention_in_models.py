"""`ops.scaled_dot_product_attention`, and our attention inside transformers. On a CPU the reference is the kernel."""

import copy

import pytest
import torch
import torch.nn.functional as F

from runner import ops
from runner.ops import _sdpa, _transformers
from runner.references import fmha


@pytest.fixture
def dtype(device, monkeypatch):
    def stand_in(*arguments, language=None, **options):
        return tuple(fmha.reference(*arguments, **options).values())

    torch.manual_seed(0)
    if device.type == "cuda":
        return torch.bfloat16
    monkeypatch.setattr(_sdpa, "attention", stand_in)
    monkeypatch.setattr(_transformers, "attention", stand_in)
    return torch.float32


@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "options"),
    [
        ((2, 4, 70), (2, 4, 70), {"is_causal": True}),
        ((2, 4, 70), (2, 4, 150), {"is_causal": True, "scale": 0.2}),
        ((2, 4, 150), (2, 4, 70), {"is_causal": True}),
        ((2, 4, 1), (2, 4, 70), {"is_causal": True}),
        ((2, 4, 70), (2, 2, 90), {"enable_gqa": True}),
        ((2, 4, 70), (1, 1, 90), {}),
        ((2, 1, 70), (4, 90), {}),
        ((70,), (90,), {}),
        ((4, 70), (2, 90), {"enable_gqa": True}),
        ((2, 1, 4, 70), (3, 4, 90), {}),
    ],
    ids=str,
)
def test_it_means_what_pytorchs_does(device, dtype, q_shape, kv_shape, options):
    q, k, v = (torch.randn(*shape, 64, device=device).to(dtype) for shape in (q_shape, kv_shape, kv_shape))
    true = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)
    out = ops.scaled_dot_product_attention(q, k, v, **options)
    torch.testing.assert_close(out.double(), true, atol=3 * torch.finfo(dtype).eps + 1e-5, rtol=0)


def test_it_refuses_what_it_cannot_do():
    q = torch.randn(2, 4, 8, 64)
    with pytest.raises(NotImplementedError, match="no attn_mask"):
        ops.scaled_dot_product_attention(q, q, q, torch.ones(8, 8, dtype=torch.bool))
    with pytest.raises(NotImplementedError, match="no dropout"):
        ops.scaled_dot_product_attention(q, q, q, None, 0.1)
    with pytest.raises(ValueError, match=r"needs enable_gqa=True; got \[2, 4, 8, 64\], \[2, 2, 8, 64\]"):
        ops.scaled_dot_product_attention(q, q[:, :2], q[:, :2])
    with pytest.raises(ValueError, match="do not broadcast"):
        ops.scaled_dot_product_attention(q, *[torch.randn(3, 4, 8, 64)] * 2)


SMALL = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.1}
MODELS = {
    "llama": SMALL | {"hidden_size": 192},
    "gemma2": SMALL | {"hidden_size": 192, "sliding_window": 20, "attn_logit_softcapping": 2.0},
}


def models(name, device, dtype):
    """Ours and eager attention at that dtype, and eager attention in fp32."""
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **MODELS[name])
    true = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()
    ours, plain = (copy.deepcopy(true).to(dtype) for _ in range(2))
    ours.set_attn_implementation(ops.register_with_transformers())
    return ours, plain, true


def assert_as_close(ours, plain, true):
    assert (ours - true).norm() <= 1.5 * (plain - true).norm() + 1e-5 * true.norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_padded_batches_and_caches(device, dtype, name):
    trio = models(name, device, dtype)
    from transformers import DynamicCache, StaticCache

    tokens = torch.randint(99, (3, 50), device=device)
    on_left = torch.arange(50, device=device) >= torch.tensor([[0], [7], [33]], device=device)
    for mask in (on_left, on_left.flip(1), on_left | True):
        assert_as_close(*(model(tokens, attention_mask=mask).logits[mask].float() for model in trio))

    def in_steps(model, cache):
        steps = [(0, 40), (40, 41), (41, 45), (45, 46)]
        calls = (model(tokens[:, a:b], attention_mask=on_left[:, :b], past_key_values=cache) for a, b in steps)
        return torch.cat([call.logits for call in calls], 1)[on_left[:, :46]].float()

    assert_as_close(*(in_steps(model, DynamicCache(config=model.config)) for model in trio))
    assert_as_close(*(in_steps(model, StaticCache(model.config, max_cache_len=64)) for model in trio))


@pytest.mark.slow
@torch.no_grad()
def test_masks_that_it_cannot_express_are_refused(device, dtype):
    model, *_ = models("llama", device, dtype)
    tokens = torch.randint(99, (1, 6), device=device)
    for words, arguments in {
        "pad on the left": {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1]])},
        "made or changed outside": {"attention_mask": torch.ones(1, 1, 6, 6, dtype=torch.bool)},
        "this mask": {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])},
    }.items():
        with pytest.raises(NotImplementedError, match=words):
            model(tokens, use_cache=False, **{key: x.to(device) for key, x in arguments.items()})

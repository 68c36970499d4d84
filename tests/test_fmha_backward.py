"""Attention's backward: its host code and its sm_90a code emulated, or on a GPU."""

import copy
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from attention_cases import BF16, CPU, FP16, failures, widened
from fmha_option_cases import CAUSAL, PACKED, PADDED, PAGED, poison_unused
from harness import trial
from hopper import assemble
from ops_cases import Dispatched

from runner import ops
from runner.references import fmha

pytest.importorskip("cutlass.cute")
from emulator.for_cute import compiled, cute_launches
from emulator.launchers import as_hopper

from runner.kernels.fmha.cute import forward
from runner.kernels.fmha.cute_backward import backward, kernel
from runner.kernels.fmha.cute_backward.passes import choose

pytestmark = pytest.mark.slow
CAPPED = {"window": 90, "softcap": 3.0}
# (batch, heads, kv_heads, q_len, kv_len, head_dim), dtype, how the inputs are drawn, options, knobs
FEW = [
    ((2, 2, 1, 150, 140, 128), BF16, {"token_major": True}, CAUSAL, {"head_splits": 1}),  # some rows have no keys
    ((1, 4, 1, 70, 130, 128), BF16, {}, {"scale": -0.2}, {"head_splits": 2}),
    ((1, 1, 1, 1, 1, 128), BF16, {}, {"scale": 0}, {}),
    ((3, 2, 1, 70, 110, 40), FP16, PACKED | {"deviation": 4}, CAPPED, {}),
    ((9, 1, 1, 1, 2, 40), FP16, PACKED, CAPPED | CAUSAL, {}),  # some sequences are empty
    ((1, 2, 1, 200, 400, 64), BF16, {}, CAUSAL | {"window": 150}, {"deterministic": True}),
    ((1, 1, 1, 70, 130, 128), BF16, {"deviation": 16}, CAUSAL, {}),  # some rows of dq are all but zero
    ((1, 1, 1, 70, 130, 256), BF16, {}, CAUSAL, {}),
    ((2, 2, 1, 130, 150, 136), BF16, PADDED | {"value_dim": 72}, CAUSAL, {"deterministic": True}),
]
MANY = [
    ((2, 8, 2, 1500, 1700, 128), BF16, {}, CAUSAL, {}),
    ((2, 8, 2, 1500, 1700, 128), FP16, {"deviation": 16}, CAUSAL | {"window": 600}, {"dq_path": "registers"}),
    ((2, 8, 8, 1100, 900, 64), BF16, {}, {}, {}),
    ((2, 4, 2, 900, 900, 256), BF16, {"deviation": 16}, CAUSAL | {"window": 500, "softcap": 50.0}, {}),
    ((2, 4, 4, 600, 600, 192), BF16, {"value_dim": 128}, CAUSAL, {}),
    ((40, 8, 2, 300, 300, 128), BF16, PACKED | {"token_major": True}, CAUSAL, {}),
    ((40, 8, 2, 300, 300, 128), BF16, PACKED, CAUSAL, {"deterministic": True}),
    ((2, 4, 4, 2100, 2500, 64), FP16, {}, {"window": 700}, {"deterministic": True}),
    ((9, 9, 3, 300, 500, 64), BF16, PADDED, CAUSAL, {}),
]


@pytest.fixture
def launches(device):
    torch.manual_seed(0)
    if device.type == "cuda":
        yield None
        return
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    with cute_launches(forward, backward) as seen:
        yield seen


def upstream_for(values):
    """Of out and of lse."""
    q, v = values["q"], values["v"]
    return torch.randn(*q.shape[:3], v.shape[3], device=q.device).to(q.dtype), torch.randn(q.shape[:3], device=q.device)


def gradients(function, values, upstream, **options):
    leaves = {name: values[name].detach().requires_grad_() for name in "qkv"}
    result = function(**values | leaves, **options)
    outputs = result.values() if isinstance(result, dict) else result
    roots, seeds = zip(
        *((x, d.to(x.dtype)) for x, d in zip(outputs, upstream, strict=True) if d is not None), strict=True
    )
    return torch.autograd.grad(roots, [*leaves.values()], seeds, materialize_grads=True)


def expected(values, upstream, **options):
    """The plain reference's gradients, and the oracle's."""
    return [gradients(fmha.reference, x, upstream, **options) for x in (values, widened(values))]


def check_case(case, device):
    sizes, dtype, drawing, options, knobs = case
    values = fmha.inputs(*sizes, dtype, device, **drawing)
    poison_unused(values)
    upstream = upstream_for(values)
    ours = gradients(forward.attention, values, upstream, **options, **knobs)
    rows_cancel = drawing.get("deviation") == 16  # only these need the pass rule's excuse for a gradient's faint rows
    assert not failures(ours, *expected(values, upstream, **options), is_gradient=rows_cancel)
    assert all(x.stride() == values[name].stride() or 1 in x.shape for name, x in zip("qkv", ours, strict=True))


@pytest.mark.parametrize("case", FEW, ids=str)
def test_awkward_problems(device, launches, case):
    check_case(case, device)


@pytest.mark.gpu
@pytest.mark.parametrize("case", MANY, ids=str)
def test_larger_problems(hopper, case):
    check_case(case, hopper)


def test_any_upstream_gradient(device, launches):
    values = fmha.inputs(1, 2, 1, 40, 30, 128, BF16, device)
    d_out, d_lse = upstream_for(values)
    interleaved = torch.stack([d_out, d_out], -1)[..., 0], d_lse.mT.contiguous().mT
    for upstream in (interleaved, (d_out[0, 0, 0].expand_as(d_out), None), (None, d_lse[0, 0, 0].expand_as(d_lse))):
        ours = gradients(ops.attention, values, upstream, causal=True)
        assert not failures(ours, *expected(values, upstream, causal=True))
        assert not ours[0][:, :, :10].any()  # these rows have no keys


@pytest.mark.parametrize("score", [-1e6, 1e12])
def test_scores_too_large_for_an_lse_in_fp32(device, launches, score):
    values = fmha.inputs(1, 1, 1, 70, 128, 128, BF16, device, score=score)
    upstream = upstream_for(values)
    found, exact = gradients(ops.attention, values, upstream), expected(values, upstream)[1]
    for ours, true, limit in zip(found, exact, (2**-7, 2**-7, 2**-8), strict=True):
        assert (ours - true).norm() < limit * true.norm()


def test_packed_sequences_are_apart(device, launches):
    """A neighbour's NaN stays there, and rows outside every sequence get zeros. Nonsense offsets stay in bounds."""
    values = fmha.inputs(1, 1, 1, 120, 120, 40, FP16, device)
    offsets = torch.tensor([3, 40, 70, 110], dtype=torch.int32, device=device)
    values |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    upstream = upstream_for(values)
    plain, true = expected(values, upstream, **CAPPED)
    for x in (values["q"], values["k"], values["v"], *upstream):
        x[:, :, :3] = x[:, :, 40:70] = x[:, :, 110:] = math.nan
    ours = gradients(ops.attention, values, upstream, **CAPPED)
    for x, clean in zip(ours, plain, strict=True):
        assert x[:, :, 40:70].isnan().all() and not x[:, :, :3].any() and not x[:, :, 110:].any()
        x[:, :, 40:70] = clean[:, :, 40:70]
    assert not failures(ours, plain, true)

    nonsense = offsets.new_tensor([90, 2**31 - 1, -(2**31), 50])
    found = gradients(
        ops.attention, values | {"cu_seqlens_q": nonsense, "cu_seqlens_k": nonsense.flip(0)}, upstream, **CAPPED
    )
    assert [x.shape for x in found] == [x.shape for x in ours]


def test_no_keys_and_no_queries(device, launches):
    for q_len, kv_len in ((5, 0), (0, 5)):
        values = fmha.inputs(1, 2, 1, q_len, kv_len, 128, BF16, device)
        found = gradients(ops.attention, values, upstream_for(values))
        assert [x.shape for x in found] == [x.shape for x in values.values()] and not any(x.any() for x in found)


def test_it_compiles_whole_and_passes_opcheck(device, launches):
    def loss(q, k, v):  # with more queries than keys, PyTorch's causal mask takes two calls
        return ops.scaled_dot_product_attention(q, k, v, is_causal=True).float().square().sum()

    q, k, v = (x.requires_grad_() for x in fmha.inputs(1, 1, 1, 12, 9, 128, BF16, device).values())
    torch.compiler.reset()
    whole = torch.compile(loss, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    true = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True).square().sum()
    for x, y in zip(*(torch.autograd.grad(root, (q, k, v)) for root in (whole(q, k, v), true)), strict=True):
        assert (x - y).norm() < 0.02 * y.norm()
    with Dispatched() as seen:
        ops.attention(q, k, v)
    torch.library.opcheck(*seen.call)


def test_a_model_learns_as_it_does_on_pytorchs_attention(device, launches):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    start = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes, **heads)).to(device, BF16)
    tokens = torch.randint(50, (1, 30), device=device)

    def losses(implementation):
        model = copy.deepcopy(start).requires_grad_(False)
        model.set_attn_implementation(implementation)
        layer = model.model.layers[0].self_attn  # only what lies behind the backward learns
        weights = [x.weight.requires_grad_() for x in (layer.q_proj, layer.k_proj, layer.v_proj)]
        optimiser = torch.optim.SGD(weights, lr=0.3)
        for _ in range(3):
            optimiser.zero_grad()
            (loss := model(tokens, labels=tokens).loss).backward()
            optimiser.step()
            yield loss.item()

    ours, theirs = [*losses(ops.register_with_transformers())], [*losses("sdpa")]
    assert ours == pytest.approx(theirs, abs=0.02) and ours[-1] < ours[0] - 0.5


@pytest.fixture
def dry(monkeypatch):
    """The passes and the sizes of each backward, for tensors that hold nothing."""
    calls = []
    monkeypatch.setattr(backward, "_compiled", lambda passes, _: lambda *given: calls.append((passes, given[10])))
    monkeypatch.setattr(forward, "_compiled", lambda *_: lambda *_: None)
    monkeypatch.setattr("torch.cuda.current_stream", lambda _: type("Stream", (), {"cuda_stream": 0}))
    with as_hopper(132):
        yield calls


@pytest.fixture
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_pytorchs_switch_orders_the_additions_to_dq(dry, deterministic_algorithms):
    values = fmha.inputs(1, 2, 1, 9, 9, 64, BF16, CPU)
    gradients(ops.attention, values, upstream_for(values))
    torch.use_deterministic_algorithms(False)
    gradients(ops.attention, values, upstream_for(values))
    assert [[x.is_ordered for x in passes] for passes, _ in dry] == [[True], [False]]
    assert [[x.gives for x in passes] for passes, _ in dry] == [[("dk", "dq", "dv")]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(1, 128), (8, 64), (4, 256)])
def test_the_same_bits_on_every_run(hopper, deterministic_algorithms, kv_heads, head_dim):
    values = fmha.inputs(2, 8, kv_heads, 3000, 3000, head_dim, BF16, hopper)
    upstream = upstream_for(values)
    first, *others = (gradients(ops.attention, values, upstream, causal=True) for _ in range(10))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(
    ("sizes", "causal", "splits"),
    [((2, 32, 8, 8192, 8192), True, 1), ((2, 16, 1, 4096, 4096), False, 2), ((2, 16, 1, 4096, 4096), True, 4)],
)
def test_a_group_is_split_only_to_fill_the_gpu(dry, sizes, causal, splits):
    q, k, v = fmha.inputs(*sizes, 128, BF16, "meta").values()
    problem = backward.Problem(q, k, v, causal=causal)
    backward.gradients(problem, q, q[..., :2].float(), q, None, False, None, None, None)
    assert dry[0][1].splits == splits


@pytest.mark.parametrize("where", ["cpu", "meta"])  # meta takes the path that torch.compile traces
@pytest.mark.parametrize(
    ("head_dim", "dtype", "drawing", "options", "words"),
    [
        (64, BF16, PAGED, {}, "no backward for a paged cache"),
        (264, BF16, {}, {}, "no backward for head dims above 256"),
        (67, BF16, {}, {}, "not multiples of 8"),
        (64, torch.float32, {}, {}, "no backward for fp32"),
        (64, BF16, {}, {"normalize": False}, "no backward for normalize=False"),
        (64, BF16, {}, {"language": "triton"}, "has no backward"),
    ],
)
def test_what_it_does_not_cover_is_refused_in_the_forward(dry, where, head_dim, dtype, drawing, options, words):
    values = fmha.inputs(1, 2, 1, 9, 20, head_dim, dtype, where, **drawing)
    values["v"].requires_grad_()
    with pytest.raises(NotImplementedError, match=words):
        ops.attention(**values, **options)


@pytest.mark.parametrize(
    ("knobs", "words"),
    [
        ({"block_m": 50}, "16 to 128, in steps of 16"),
        ({"block_m": 128}, "more shared memory or registers"),
        ({"dq_path": "tmem"}, "shared or registers"),
        ({"head_splits": 3}, "must divide the 2 heads"),
        ({"block_n": 64}, "the only knobs are"),
    ],
)
def test_bad_knobs_are_refused_in_the_forward(dry, knobs, words):
    q, k, v = fmha.inputs(1, 2, 1, 9, 20, 128, BF16, CPU).values()
    with pytest.raises(NotImplementedError, match=words):
        forward.attention(q.requires_grad_(), k, v, **knobs)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_it_compiles_for_hopper_with_no_spill(head_dim):
    pytest.importorskip("triton")  # for its ptxas
    passes = choose(head_dim, head_dim, False)
    report = assemble(compiled(kernel.launch, [passes, backward.ELEMENTS[BF16]], kernel.examples())[1])
    assert report.count(" 0 bytes spill stores") == len(passes) + 2
    assert "serialized" not in report and "ignored" not in report


@pytest.mark.gpu
def test_memory_is_linear_in_the_length(hopper):
    def peak(length):
        inputs = lambda: fmha.inputs(2, 4, 4, length, length, 128, BF16, hopper)  # noqa: E731
        operator = {"optional_outputs": ["lse"]}
        record = trial(ops.attention, inputs, fmha.reference, hopper, operator=operator, backward=True, timer="none")
        assert record["status"] == "pass", record["reason"]
        return record["peak_mib"]

    assert peak(4096) == pytest.approx(4 * peak(1024), rel=0.1)


@pytest.mark.gpu
def test_past_two_to_the_31(hopper):
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB")
    values = fmha.inputs(2**16 + 3, 2, 1, 128, 8, 128, BF16, hopper)
    d_out = torch.randn_like(values["q"])
    ours = [x[-2:] for x in gradients(ops.attention, values, (d_out, None))]
    assert not failures(ours, *expected({name: x[-2:] for name, x in values.items()}, (d_out[-2:], None)))

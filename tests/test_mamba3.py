import math
import sys

import pytest
import torch
from attention_cases import failures, widened
from harness import QUICK, run, trial
from hopper import needs_nvcc
from test_planning import plan
from torch.nn.functional import silu

from runner.kernels.mamba3_mimo import upstream
from runner.kernels.mamba3_mimo.checks import SCHEDULE
from runner.measure.spec import Recipe
from runner.references import mamba3_mimo as mamba

pytestmark = pytest.mark.slow
BF16, FP16, FP32, CPU = torch.bfloat16, torch.float16, torch.float32, torch.device("cpu")
BARE = {"gate": False, "skip": False}
# (B, S, H, G, N, P, R, divisor), dtype, options of the inputs, keywords of the call
EMULATED = [
    ((1, 75, 2, 1, 128, 64, 4, 2), BF16, {}, {"segments": 3}),
    ((2, 50, 2, 2, 48, 68, 3, 4), BF16, BARE, {"segments": 1}),
    ((1, 70, 1, 1, 64, 32, 1, 2), FP32, {"decays": False}, {"segments": 1, "threads": 128}),
]
CASES = [
    *EMULATED,
    ((2, 1001, 4, 2, 128, 64, 4, 4), BF16, {}, {}),
    ((1, 1, 1, 1, 64, 64, 2, 2), FP16, {}, {}),
    ((1, 4096, 2, 1, 128, 64, 1, 2), BF16, {"decays": False}, {}),
    ((1, 333, 2, 1, 128, 64, 4, 2), FP32, {}, {}),
    ((1, 333, 2, 1, 128, 64, 4, 2), FP32, {}, {"tf32": True}),
    ((1, 145, 1, 1, 128, 64, 8, 4), BF16, {}, {"chunk_size": 16}),
    ((1, 145, 1, 1, 256, 128, 7, 4), BF16, {}, {}),
    ((1, 23, 1, 1, 192, 64, 5, 2), BF16, {}, {"segments": 12, "chunk_size": 2, "threads": 128}),
]


def draw(sizes, dtype, device=CPU, **options):
    return {name: x if name in SCHEDULE else x.to(dtype) for name, x in mamba.inputs(*sizes, device, **options).items()}


def recurrence(q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z=None, mimo_z=None, D=None):
    """The definition, a token at a time. A pair is a complex number, and rotation a product."""
    out = torch.zeros_like(v)
    for b, head in torch.ones(v.shape[0], v.shape[2]).nonzero().tolist():
        group = head // (v.shape[2] // q.shape[3])
        theta, state, last = torch.zeros(q.shape[4] // 2, dtype=q.dtype), 0, 0
        for t in range(v.shape[1]):
            step, share, decay = dt[b, head, t], trap[b, head, t].sigmoid(), adt[b, head, t].exp()
            theta[: angles.shape[3]] += math.pi * angles[b, t, head].tanh() * step
            query, key = (
                torch.view_as_real(torch.view_as_complex(x.unflatten(1, (-1, 2))) * (1j * theta).exp()).flatten(1)
                for x in (q[b, t, :, group] + q_bias[head], k[b, t, :, group] + k_bias[head])
            )
            x = v[b, t, head] * mimo_v[head]
            state, last = decay * (state + (1 - share) * step * last) + share * step * key.T @ x, key.T @ x
            o = query @ state + (0 if D is None else D[head] * x)
            out[b, t, head] = (mimo_o[head] * o * (1 if z is None else silu(z[b, t, head] * mimo_z[head]))).sum(0)
    return out


def test_the_vector():
    rows = {
        "q": ([1, 0, 0, 1, 1, 1], (1, 3, 1, 1, 2)),
        "k": ([1, 2, -1, 1, 0.5, 0], (1, 3, 1, 1, 2)),
        "v": ([1, 2, -1], (1, 3, 1, 1)),
        "z": ([1, -1, 2], (1, 3, 1, 1)),
        "angles": ([0.5, 1, -0.5], (1, 3, 1, 1)),
        "q_bias": ([0.5, 0], (1, 1, 2)),
        "k_bias": ([0, -0.5], (1, 1, 2)),
        "D": ([0.25], (1,)),
        "mimo_v": ([0.5], (1, 1, 1)),
        "mimo_z": ([1.5], (1, 1, 1)),
        "mimo_o": ([2], (1, 1, 1)),
        "dt": ([0.5, 0.25, 1], (1, 1, 3)),
        "adt": ([-0.1, -0.2, -0.3], (1, 1, 3)),
        "trap": ([0, 1, -1], (1, 1, 3)),
    }
    values = {name: torch.tensor(data, dtype=torch.float64).view(shape) for name, (data, shape) in rows.items()}
    for y in (recurrence(**values), mamba.chunked(**values), mamba.chunked(**values, chunk_size=2)):
        assert y.flatten().tolist() == pytest.approx([0.766476071431541, -0.244278318201396, -7.523039304807818], 1e-13)


@pytest.mark.parametrize(("divisor", "chunk", "options"), [(2, 16, {}), (4, 37, BARE), (4, 1, {"decays": False})])
def test_the_chunked_form_is_the_recurrence(divisor, chunk, options):
    values = widened(mamba.inputs(2, 45, 4, 2, 8, 3, 3, divisor, CPU, **options))
    torch.testing.assert_close(mamba.chunked(**values, chunk_size=chunk), recurrence(**values), atol=1e-12, rtol=1e-12)


def check(function, sizes=(1, 141, 4, 2, 64, 32, 2, 4), dtype=BF16, device=CPU, inputs=(), options=(), **conditions):
    operator = {"positional": [], "options": dict(options)}
    make = lambda: draw(sizes, dtype, device, **dict(inputs))  # noqa: E731
    return trial(function, make, mamba.chunked, device, operator=operator, timer="none", **conditions)


@pytest.mark.parametrize("dropped", ["adt", "D", "q_bias", "k_bias", "angles", "z", "look-ahead", None])
def test_dropping_any_term_is_wrong(dropped, monkeypatch):
    def kernel(**x):
        if dropped == "z":
            del x["z"]
        elif dropped in x:
            x[dropped] = torch.zeros_like(x[dropped])
        with monkeypatch.context() as patch:
            if dropped == "look-ahead":
                patch.setattr(mamba, "trapezoid", lambda dt, trap: [trap.sigmoid() * dt] * 2)
            return mamba.chunked(**x, chunk_size=16)

    assert check(kernel)["status"] == ("wrong" if dropped else "pass")


def test_tf32_is_named_and_passes_only_where_allowed():
    def kernel(tf32=False, **x):
        return mamba.chunked(**x, tf32=True, chunk_size=8)

    record = check(kernel, dtype=FP32)
    assert record["status"] == "wrong" and "TF32" in record["reason"]
    assert check(kernel, dtype=FP32, options={"tf32": True})["status"] == "pass"


@pytest.mark.parametrize("divisor", [2, 4])
def test_split_half_puts_each_pair_half_the_width_apart(divisor):
    values = mamba.inputs(1, 3, 2, 1, 8, 4, 2, divisor, CPU)
    moved = upstream.split_half(values)
    for name, x in values.items():
        order = [0, 2, 4, 6, 1, 3, 5, 7] if name[0] in "qk" else slice(None)
        assert torch.equal(moved[name], x[..., order])


def test_upstream_loads_though_its_package_cannot_be_imported(tmp_path, monkeypatch):
    folder = tmp_path / "mamba_ssm" / "ops" / "tilelang" / "mamba3"
    folder.mkdir(parents=True)
    (tmp_path / "mamba_ssm" / "__init__.py").write_text("import selective_scan_cuda")
    (folder / "mamba3_mimo.py").write_text("mamba3_mimo = 'found'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "modules", {name: x for name, x in sys.modules.items() if "mamba_ssm" not in name})
    assert upstream._their_function.__wrapped__() == "found" and "mamba_ssm" not in sys.modules


def test_the_experiment_has_both_dtypes_and_tf32_apart():
    heads = [case.head for case in plan("experiment=mamba3_vs_upstream", "shape=s512")]
    found = {(head["dtype"], head["options"].get("tf32", False), head["backend"]) for head in heads}
    kinds = [("bf16", False), ("fp32", False), ("fp32", True)]
    assert found == {(*kind, backend) for kind in kinds for backend in ("tilelang", "mamba_ssm")}


def test_the_command_on_whatever_this_machine_has(tmp_path):
    done = run(tmp_path, "kernel=mamba3_mimo", "shape=tiny", "recipe=usual,non_decaying", "-m", *QUICK)
    assert done.code == 0 and done.by_backend["eager"]["status"] == "pass"


@pytest.fixture
def ours():
    pytest.importorskip("tilelang")
    from runner.kernels.mamba3_mimo import tilelang_forward

    compiled = tilelang_forward._compiled
    yield tilelang_forward.mamba3_mimo
    compiled.cache_clear()  # of emulated kernels


@needs_nvcc
@pytest.mark.parametrize("case", EMULATED, ids=str)
def test_tilelang_emulated(ours, case):
    from emulator.for_tilelang import tilelang_launches

    sizes, dtype, options, keywords = case
    torch.manual_seed(0)
    values = draw(sizes, dtype, **options)
    values["angles"] = values["angles"][:, :, :1].expand_as(values["angles"])  # as real layers share them
    with tilelang_launches():
        result = ours(**values, **keywords)
    assert not failures(result, mamba.chunked(**values), mamba.chunked(**widened(values)))


@pytest.mark.parametrize("name", ["s512", "s2048_h32", "s2048_r1", "s2048_b16"])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_scratch_is_at_most_the_inputs_and_the_output(ours, name, dtype, monkeypatch):
    from emulator.launchers import as_hopper

    from runner.kernels.mamba3_mimo import tilelang_forward

    launches = []
    monkeypatch.setattr(tilelang_forward, "_compiled", lambda *_: lambda *arguments: launches.append(arguments))
    (case,) = plan("kernel=mamba3_mimo", f"shape={name}", "backend=eager")
    values = draw(case.head["dims"].values(), dtype, torch.device("meta"))
    with as_hopper(132):
        ours(**values)
    states, totals, out, borders, _ = launches[-1][-5:]
    assert states.nbytes + totals.nbytes <= out.nbytes + sum(x.nbytes for x in values.values())
    assert (borders + 1) * out.shape[0] * out.shape[2] >= 80, "most SMs have a block"


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: {"k": x["k"][:, 1:]}, ValueError, "expected k"),
        (lambda x: {"dt": x["dt"].bfloat16()}, ValueError, "dt must be torch.float32"),
        (lambda x: {"z": None}, ValueError, "come together"),
        (lambda x: {"angles": x["angles"][..., :3]}, ValueError, "2 or 4 times"),
        (lambda x: {"q": x["q"].requires_grad_()}, NotImplementedError, "no backward"),
        (lambda x: {"chunk_size": 65}, NotImplementedError, "chunk_size"),
        (lambda x: {"segments": 0}, NotImplementedError, "segments"),
        (lambda x: draw((1, 5, 1, 1, 256, 32, 2, 2), FP32), NotImplementedError, "shared memory"),
    ],
)
def test_tilelang_refuses_clearly(ours, change, error, words):
    from emulator.launchers import as_hopper

    values = draw((1, 5, 2, 1, 32, 32, 2, 2), BF16)
    with as_hopper(), pytest.raises(error, match=words):
        ours(**values | change(values))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_tilelang_on_a_gpu(ours, hopper, case):
    sizes, dtype, inputs, keywords = case
    knobs = {name: value for name, value in keywords.items() if name != "tf32"}
    recipe = Recipe(layout="padded" if inputs == BARE else None)
    options = {"tf32": "tf32" in keywords}
    record = check(ours, sizes, dtype, hopper, inputs, options, backend={"knobs": knobs}, recipe=recipe)
    assert record["status"] == "pass", record["reason"]


@pytest.mark.gpu
def test_tilelang_past_two_to_the_31(ours, hopper):
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB")
    values = draw((1, 100, 32, 1, 16, 64, 1, 4), BF16, hopper)
    batched = {name for name in values if name in ("q", "k", "v", "z", *SCHEDULE)}
    many = {name: x.expand(10600, *x.shape[1:]) if name in batched else x for name, x in values.items()}
    assert torch.equal(ours(**many)[-1], ours(**values, segments=1)[0])
    torch.cuda.empty_cache()

"""Tile geometry, masks and the references of sparse and FP4 attention."""

import math

import pytest
import torch
from attention_cases import BF16, CPU, EVEN, NARROW, ODD, RAGGED, TILE256, WIDE, failures, widened
from hypothesis import given
from hypothesis import strategies as st

from runner.references import fp4_attention as fp4
from runner.references import quadrants, sparse_attention, video_tiles, vsa
from runner.references.video_tiles import Layout, geometry


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_vector():
    sizes, untile, source = geometry(Layout((3,), (2, 3, 3), (2, 2, 2)), CPU)
    assert sizes.tolist() == [3, 8, 4, 4, 2]
    assert untile.tolist() == [0, 1, 2, 8, 9, 16, 10, 11, 17, 24, 25, 32, 12, 13, 18, 14, 15, 19, 26, 27, 33]
    assert source[untile].tolist() == list(range(21))


@pytest.mark.parametrize(
    ("sizes", "counts", "kept", "densities"),
    [
        (([256, 414], 37, 15, 26, 64), (15100, 11, 280, 18624), (56, 28), (0.2593, 0.1668)),
        (([256, 810], 72, 24, 42, 64), (73642, 17, 1188, 77120), (238, 119), (0.2227, 0.1254)),
        (ODD[1:6], (663, 3, 18, 1344), (4, 2), (0.4286, 0.3469)),
        (EVEN[1:6], (616, 2, 8, 640), (2, 1), (0.52, 0.44)),
        (TILE256[1:6], (1194, 2, 4, 1536), (1, 1), (0.6667, 0.6667)),
    ],
)
def test_the_model_layouts(sizes, counts, kept, densities):
    layout = Layout.of(*sizes)
    assert (layout.tokens, layout.prefix_tiles, layout.video_tiles, len(geometry(layout, CPU).source)) == counts
    for sparsity, keep, density in zip((0.8, 0.9), kept, densities, strict=True):
        mask = video_tiles.select(torch.randn(layout.tiles, layout.tiles), layout, sparsity)
        assert layout.keep(sparsity) == keep and mask.sum() == layout.pairs(sparsity)
        assert float(mask.double().mean()) == pytest.approx(density, abs=5e-5)


def test_keep_includes_its_rounding_error():
    assert [Layout((), (4, 4, 40)).keep(sparsity) for sparsity in (0, 0.7, 1)] == [10, 4, 1]


@given(st.lists(st.integers(0, 150), max_size=3), st.tuples(*[st.integers(1, 11)] * 3), st.sampled_from([64, 256]))
def test_real_tokens_fill_the_front_of_each_tile(prefix, video, tile):
    layout = Layout.of(prefix, *video, tile)
    sizes, _, source = geometry(layout, CPU)
    assert torch.equal(source.view(-1, tile) >= 0, torch.arange(tile) < sizes[:, None])
    assert sizes.min() > 0 and sizes.sum() == layout.tokens


def attended(mask, sizes, slots):
    real = (torch.arange(slots) < sizes[:, None]).flatten()
    return mask.repeat_interleave(slots, -1).repeat_interleave(slots, -2) & real


@pytest.mark.parametrize("sizes", [NARROW, WIDE])
def test_the_oracle_in_pieces_is_masked_attention(sizes, monkeypatch):
    monkeypatch.setattr(sparse_attention, "ELEMENTS_PER_PIECE", 1)
    q, k, v, mask, counts = sparse_attention.inputs(*sizes, torch.float64, CPU).values()
    mask[0, 0, -1] = False
    scores = (q @ k.mT / math.sqrt(sizes[-1])).masked_fill(~attended(mask, counts, sizes[5]), -math.inf)
    found = sparse_attention.attention(q, k, v, mask, counts)
    torch.testing.assert_close(found["out"], scores.softmax(3).nan_to_num() @ v)
    torch.testing.assert_close(found["lse"], scores.logsumexp(3))


def test_the_layer_on_packed_tokens():
    q, k, v, gate, layout, sparsity = vsa.inputs(*RAGGED, torch.float64, CPU, sparsity=0.5).values()
    result = vsa.vsa(q, k, v, gate, layout, sparsity)[0, :, 0]
    q, k, v, gate = (x[0, :, 0] for x in (q, k, v, gate))
    tile = geometry(layout, CPU).untile // 64
    means = [torch.stack([x[tile == number].mean(0) for number in range(6)]) for x in (q, k, v)]
    scores = means[0] @ means[1].T / math.sqrt(128)
    mask = scores >= scores[:, 2:].topk(2).values[:, -1:]
    mask[:2] = mask[:, :2] = True
    fine = (q @ k.T / math.sqrt(128)).masked_fill(~mask[tile][:, tile], -math.inf).softmax(1) @ v
    torch.testing.assert_close(result, fine + (scores.softmax(1) @ means[2])[tile] * gate)


@pytest.mark.parametrize("sizes", [ODD, EVEN, TILE256])
def test_quadrants_attend_to_exactly_what_the_mask_does(sizes):
    *_, mask, counts = sparse_attention.inputs(*sizes, BF16, CPU).values()
    listed, lengths, valid, quads = quadrants.to_blocks(mask, counts, sizes[5])
    assert (quads is None) == (sizes[5] == 256)
    halves = torch.zeros(len(valid), len(valid), dtype=torch.bool)
    for row, length in enumerate(lengths[0, 1].tolist()):
        blocks = listed[0, 1, row].tolist()
        assert blocks[:length] == sorted(set(blocks[:length]), reverse=True) and not any(blocks[length:])
        for place, block in enumerate(blocks[:length]):
            quad = 15 if quads is None else int(quads[0, 1, row, place])
            halves[2 * row : 2 * row + 2, 2 * block : 2 * block + 2] = (quad >> torch.arange(4) & 1).view(2, 2)
    expected = attended(mask[0, 1], counts, sizes[5])
    assert torch.equal(attended(halves, valid, 64)[: len(expected), : len(expected)], expected)


def test_densities():
    mask = torch.tensor([[1, 0, 0], [0, 0, 1], [1, 1, 0]]).bool()
    found = quadrants.densities(mask, torch.full((3,), 64), 64)
    expected = {"tile_density": 4 / 9, "q64_k64": 4 / 16, "q128_k64": 4 / 8, "q64_k128": 3 / 8, "q128_k128": 3 / 4}
    assert found == expected | {"block128_density": 3 / 4}


def test_correlated_tokens_make_neighbouring_tiles_agree():
    def shares(correlated):
        values = sparse_attention.inputs(1, [256, 414], 37, 15, 26, 64, 2, 128, BF16, CPU, correlated=correlated)
        found = sparse_attention.metrics(values["q"], values["mask"], values["sizes"])
        return [found[name] for name in ("q64_k64", "q128_k64", "q64_k128", "q128_k128")]

    assert shares(True) == pytest.approx([0.258, 0.333, 0.337, 0.427], abs=0.01) and shares(False)[3] > 0.55


def test_fp4_rounding_is_the_formats():
    sizes = torch.cat([torch.arange(0, 8, 1 / 64), torch.logspace(-4, 2.6, 2000)])
    assert torch.equal(fp4.e4m3(sizes), sizes.to(torch.float8_e4m3fn).float())
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 9, -0.3, -2.4, -5.5])
    assert fp4.e2m1(ties).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -2, -6]


def block_by_block(q, k, v, order, factor, delta):
    """The online softmax as a kernel runs it."""
    q, k, v = fp4.through_fp4(q), fp4.through_fp4(k), fp4.through_fp4(v.T).T
    top, total, acc = torch.full((len(q), 1), -math.inf), 0, 0
    for keys in (slice(128 * block, 128 * block + 128) for block in order):
        scores = (q @ k[keys].T + delta[:, keys]) / math.sqrt(q.shape[1])
        before, top = top, torch.maximum(top, scores.amax(1, keepdim=True))
        weights = (factor * (scores - top).exp()).view(len(q), 8, 16)
        units = weights.amax(2, keepdim=True) / 6
        total = total * (before - top).exp() + weights.sum((1, 2))[:, None]
        acc = acc * (before - top).exp() + (fp4.e2m1(weights / units) * fp4.e4m3(units)).flatten(1) @ v[keys]
    return acc / total


@pytest.mark.parametrize("options", [{}, {"two_level": True, "smooth_q": "block", "smooth_k": True}])
def test_the_fp4_oracle_fixes_the_order_of_blocks(options):
    q, k, v = torch.randn(3, 1, 1, 384, 64).bfloat16() + 1
    smooth_k = k - k.mean(2, keepdim=True) if options else k
    means = q.view(3, 128, 64).mean(1).repeat_interleave(128, 0) * bool(options)
    delta, factor = means.float() @ smooth_k[0, 0].float().T, 2688 if options else 1
    every = {"mask": torch.ones(1, 1, 6, 6, dtype=torch.bool), "sizes": torch.full((6,), 64)}
    dense, sparse = (fp4.attention(q.float(), k.float(), v.float(), **x, **options)[0, 0] for x in ({}, every))
    for found, order in ((dense, [2, 1, 0]), (sparse, [0, 1, 2])):
        expected = block_by_block(q[0, 0] - means, smooth_k[0, 0], v[0, 0], order, factor, delta)
        assert (found - expected).norm() < 1e-4 * expected.norm()
    assert (dense - sparse).norm() > 1e-3 * dense.norm()


def test_fp4_costs_about_a_fifth_yet_its_gate_sees_small_faults():
    values = fp4.inputs(*ODD, BF16, CPU, correlated=False)
    plain, oracle = fp4.attention(**values, blur=True), fp4.attention(**widened(values, torch.float32))
    figures = fp4.metrics(**values, out=plain)
    assert 0.18 < figures["rel_l2_vs_exact"] < 0.2 and 0.975 < figures["cosine_vs_exact"] < 0.99
    assert not failures(fp4.attention(**values), plain, oracle)
    for fault in ({"two_level": True}, {"smooth_k": True}):
        assert failures(fp4.attention(**values, **fault), plain, oracle)
    assert failures(torch.nn.functional.scaled_dot_product_attention(*values.values()), plain, oracle)

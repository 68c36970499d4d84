"""The emulator agrees with a GPU on kernels that have passed on one, and it catches the faults that it says it does."""

import pytest
import torch
from attention_cases import BF16, CPU, failures, widened
from emulator import Fault, TensorMap, launch

from runner.references import dsa_index, fmha


def test_triton_attention():
    kernel = pytest.importorskip("runner.kernels.fmha.triton_forward")
    from emulator.launchers import triton_launches

    torch.manual_seed(0)
    values = fmha.inputs(1, 2, 1, 70, 203, 128, BF16, CPU)
    with triton_launches():
        result = kernel.attention(**values, causal=True)
    assert not failures(result, fmha.reference(**values, causal=True), fmha.reference(**widened(values), causal=True))


def test_cuda_index_scores():
    module = pytest.importorskip("runner.kernels.dsa_index.cuda_forward")
    from emulator.launchers import nvrtc_launches

    from runner.kernels.dsa_index.scores import index_scores

    torch.manual_seed(0)
    values = dsa_index.inputs(1, 67, 141, 8, 64, BF16, CPU, "causal")
    with nvrtc_launches(module):
        result = index_scores(**values)
    assert not failures(result, dsa_index.reference(**values), dsa_index.reference(**widened(values)))


# One thread has TMA load a row, and then has it store that row again.
ROUND_TRIP = """
.shared .align 128 .b8 tile[256];
.entry copy(.param .align 64 .b8 source[128], .param .align 64 .b8 target[128]) {
  .reg .pred p; .reg .b32 lane, word; .reg .b64 from, to;
  mov.b64 from, source; mov.b64 to, target; mov.u32 lane, %laneid; setp.ne.u32 p, lane, 0; @p ret;
  mbarrier.init.shared.b64 [tile+128], 1;
  mbarrier.arrive.expect_tx.shared.b64 _, [tile+128], 128;
  cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [from, {0}], [tile+128];
  again: mbarrier.try_wait.parity.shared.b64 p, [tile+128], 0; @!p bra again;
  st.shared.u32 [tile+4], 7;
  fence.proxy.async;
  cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [to, {0}], [tile];
  cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; ret;
}
"""


def round_trip(ptx):
    tensors = [torch.arange(32, dtype=torch.int32), torch.zeros(32, dtype=torch.int32)]
    launch(ptx, "copy", [1], 32, 0, [TensorMap(x.data_ptr(), (32,), (4,), (32,), 16) for x in tensors], tensors)
    return tensors[1].tolist()


def test_a_copy_lands_only_when_it_is_waited_for():
    assert round_trip(ROUND_TRIP) == [0, 7, *range(2, 32)]
    assert round_trip(ROUND_TRIP.replace("again: mbarrier", "//"))[2:] == [-1] * 30


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("[tile+4]", "[tile+256]", "out of bounds"),
        ("[tile+4]", "[tile+2]", "misaligned"),
        ("fence.proxy.async;", "", "no fence"),
        ("[tile+128], 128;", "[tile+128], 256;", "deadlock"),
        ("commit_group;", "commit_group; st.shared.u32 [tile], 9;", "overwritten"),
        ("mbarrier.init", "//", "before it is initialised"),
        ("@p ret;", "", "more arrivals"),
    ],
)
def test_faults(right, wrong, words):
    with pytest.raises(Fault, match=words):
        round_trip(ROUND_TRIP.replace(right, wrong))


def test_an_accumulator_that_is_read_too_early(monkeypatch):
    kernel = pytest.importorskip("runner.kernels.fmha.triton_forward")
    from emulator import launchers

    def hasty(ptx, *rest):
        launch(ptx.replace("wgmma.wait_group.sync.aligned 0", "wgmma.wait_group.sync.aligned 7"), *rest)

    monkeypatch.setattr(launchers, "launch", hasty)
    with launchers.triton_launches(), pytest.raises(Fault, match=r"before wgmma\.wait_group"):
        kernel.attention(**fmha.inputs(1, 2, 1, 70, 203, 128, BF16, CPU), causal=True)

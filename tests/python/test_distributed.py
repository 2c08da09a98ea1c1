"""torchrun runs this file itself on each rank."""

import dataclasses
import gc
import os
import pickle
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from random_data import feed_forward, normal

import nybl
from nybl.distributed import ExpertParallel, local_experts, shard


def check_layer(group, experts, tokens_by_rank, dtype, highest_id, format=None):
    torch.manual_seed(experts)  # The same layer and batch on every rank.
    rank, total = dist.get_rank(group), sum(tokens_by_rank)
    ffn = feed_forward(experts, 96, 64, device="cpu", dtype=dtype, gpt_oss=True)
    if format is not None:
        ffn = ffn.map(partial(nybl.quantize, format=format))
    x, weights = normal(total, 96, device="cpu"), torch.rand(total, 3)
    ids = torch.randint(-1, highest_id + 1, (total, 3), dtype=torch.int32)
    sums = nybl.moe(x, ffn, ids, weights, out_dtype=torch.float32)

    layer = ExpertParallel(shard(ffn, group), experts, group)
    result = layer(*(part.split(tokens_by_rank)[rank] for part in (x, ids, weights)))
    # Only the order of the FP32 sum differs, so the result is that sum's rounding.
    expected = sums.split(tokens_by_rank)[rank]
    assert result.dtype == x.dtype
    assert result.shape == expected.shape
    assert ((expected - 1e-6).bfloat16() <= result).all()
    assert (result <= (expected + 1e-6).bfloat16()).all()


def check_group(group):
    ranks = dist.get_world_size(group)
    for experts, tokens, dtype, highest_id in (
        (8, [5, 9, 1, 30], torch.bfloat16, 8),
        (7, [0, 12, 3, 0], "mxfp4", 7),  # Uneven experts, and ranks with no tokens of their own.
        (8, [4, 4, 4, 4], "mxfp4", 0),  # Only the first rank is sent any.
        (1, [3, 2, 0, 6], torch.bfloat16, 1),  # Ranks with no experts.
        (4, [0, 0, 0, 0], torch.bfloat16, 3),
    ):
        check_layer(group, experts, tokens[:ranks], dtype, highest_id)
    for format in ("fp8", "nvfp4", "int4"):
        check_layer(group, 3, [2, 5, 0, 3][:ranks], torch.bfloat16, 3, format)
    assert len(local_experts(7, group)) in (7 // ranks, 7 // ranks + 1)
    with pytest.raises(nybl.Error, match="this rank's"):
        ExpertParallel(feed_forward(8, 32, 32, device="cpu"), 8, group)


def check_disagreements():
    """The last rank differs. All must raise the same error, and then be able to go on."""
    odd, ranks = dist.get_rank() == dist.get_world_size() - 1, dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    ffn = feed_forward(2, 64, 32, device="cpu", dtype="mxfp4")
    layer = ExpertParallel(ffn, 2 * ranks)
    x, weights = normal(3, 64, device="cpu"), torch.rand(3, 2)
    ids = torch.randint(2 * ranks, (3, 2))
    expected = layer(x, ids, weights)

    def refused(message, usual, unusual):
        with pytest.raises(nybl.Error, match=f"ExpertParallel: {message}"):
            (unusual if odd else usual)()
        assert torch.equal(layer(x, ids, weights), expected)

    last, larger = f"rank {ranks - 1}", feed_forward(3, 64, 32, device="cpu", dtype="mxfp4")
    for message, arguments in (
        (f"experts: .* on {last}", (larger, 2 * ranks + 1)),
        (f"limit: .* on {last}", (dataclasses.replace(ffn, limit=7.0), 2 * ranks)),
        (f"gate: .* on {last}", (feed_forward(2, 64, 32, device="cpu"), 2 * ranks)),
        (f"{last}: ffn: expected this rank's", (larger, 2 * ranks)),
        (f"{last}: .*NoneType", (None, 2 * ranks)),
    ):
        refused(
            message, partial(ExpertParallel, ffn, 2 * ranks), partial(ExpertParallel, *arguments)
        )

    usual = partial(layer, x, ids, weights)
    for message, arguments in (
        (f"x: .*float16 on {last}", (x.half(), ids, weights)),
        (f"top_k: .*1 on {last}", (x, ids[:, :1], weights[:, :1])),
        (f"{last}: moe: .*D=32", (x[:, :32], ids, weights)),
        (f"{last}: moe: ids", (x, weights, weights)),
        (f"{last}: x, ids, weights", (x, ids[:2], weights[:2])),
        (f"{last}: weights: expected a tensor", (x, ids, None)),
    ):
        refused(message, usual, partial(layer, *arguments))

    dist.broadcast_object_list(first := [layer], 0)
    with pytest.raises(nybl.Error, match="rank 1: the layer: expected one with this rank's"):
        first[0](x, ids, weights)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x, ids, weights), expected)


def check_data_parallel():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(()))
            ffn = feed_forward(2, 64, 32, device="cpu", gpt_oss=True)
            self.experts = ExpertParallel(ffn, 2 * dist.get_world_size())

        def forward(self, x, logits):
            return self.gain * self.experts(x, *nybl.route(logits, 2))

    torch.manual_seed(dist.get_rank())
    model = Model().to(torch.float32)
    inputs = torch.randn(9, 64), torch.randn(9, 2 * dist.get_world_size())
    expected = model(*inputs)
    assert torch.equal(torch.nn.parallel.DistributedDataParallel(model)(*inputs), expected)


@pytest.mark.once
def test_two_and_four_ranks():
    loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-endpoint=127.0.0.1:0"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [*torchrun, *loopback, "--nproc-per-node=4", __file__]
    subprocess.run(command, env=environment, check=True, timeout=600)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check_group(None)
    check_disagreements()
    check_data_parallel()
    pair, _ = dist.new_subgroups(2)
    check_group(pair)
    # A group's threads run until nothing refers to it. One that is still letting go of tensors
    # when Python exits aborts the process.
    dist.destroy_process_group()
    last_used = weakref.ref(pair)
    del pair, _
    gc.collect()
    assert last_used() is None

"""One expert layer over several processes, on their GPUs if each has one and else on the CPU.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import os

import torch
import torch.distributed as dist

import nybl
from nybl.distributed import ExpertParallel, local_experts

EXPERTS, TOP_K, D, H, TOKENS = 32, 4, 512, 1024, 16


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())

    # No rank ever holds another's weights.
    own = local_experts(EXPERTS)
    matrices = (
        nybl.quantize(torch.randn(len(own), n, k, device=device) / k**0.5)
        for n, k in ((H, D), (H, D), (D, H))
    )
    layer = ExpertParallel(nybl.FeedForward(*matrices), EXPERTS)

    x = torch.randn(TOKENS, D, device=device, dtype=torch.bfloat16)
    ids, weights = nybl.route(torch.randn(TOKENS, EXPERTS, device=device), TOP_K)
    y = layer(x, ids, weights)
    print(f"rank {dist.get_rank()}: experts {own}, output {list(y.shape)}, norm {y.norm():.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

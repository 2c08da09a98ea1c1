import runpy
import sys
from pathlib import Path

import torch
from random_data import normal
from safetensors.torch import save_file

ROOT = Path(__file__).parents[2]


def run(script, monkeypatch, *arguments):
    monkeypatch.syspath_prepend((ROOT / script).parent)
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_path(str(ROOT / script), run_name="__main__")


def test_real_layer_from_a_file(device, tmp_path, monkeypatch, capsys):
    shapes = {"gate": (96, 64), "up": (96, 64), "down": (64, 96), "h": (4, 96)}
    layer = {name: normal(*shape, device="cpu") for name, shape in shapes.items()}
    # Spans of 3, 4 and 15, and a block of zeros, which does not count.
    second_blocks = torch.tensor([2.0**3, 2.0**4, 2.0**15, 0])[:, None].expand(4, 32)
    layer["x"] = torch.cat([torch.ones(4, 32), second_blocks], 1).bfloat16()
    save_file(layer, path := tmp_path / "layer.safetensors")
    run("examples/real_layer.py", monkeypatch, "--load", path, "--device", device)
    assert "activations, x 50.00% 75.00% 0% 0% 15" in " ".join(capsys.readouterr().out.split())


def test_expert_parallel_on_one_rank(monkeypatch, capsys):
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in (ranks | loopback).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    run("examples/expert_parallel.py", monkeypatch)
    assert "experts range(0, 32), output [16, 512]" in capsys.readouterr().out


def test_gpt_oss_benchmark(monkeypatch, capsys):
    run("benchmarks/models/gpt_oss_gpu.py", monkeypatch, "--dry-run")
    assert "Each expert layer is within" in capsys.readouterr().out

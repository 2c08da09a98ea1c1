import os
import subprocess
import sys

# With no compiler to find and nowhere to cache, a result can only come from the built library.
FIRST_CALL = """
import sys, torch, nybl
device = sys.argv[1]
x = torch.ones(37, 1824, dtype=torch.bfloat16).to(device)
codes, scales = (torch.full((93, n), v, dtype=torch.uint8) for n, v in ((912, 0x22), (57, 127)))
y = nybl.gemm(x, nybl.MXFP4(codes, scales).to(device), out_dtype=torch.float32)
assert y.cpu().eq(1824).all()
assert not {"triton", "transformers", "torch._inductor"} & set(sys.modules)
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "/libgomp" in line}
assert len(runtimes) == 1, runtimes
"""


def test_first_call_needs_no_compiler(device, tmp_path):
    tmp_path.chmod(0o555)
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    environment = {**os.environ, "PATH": "", "HOME": str(tmp_path), "PYTHONPATH": paths}
    environment["CUDA_DISABLE_PTX_JIT"] = "1"
    command = [sys.executable, "-c", FIRST_CALL, device]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]

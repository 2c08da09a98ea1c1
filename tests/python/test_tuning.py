import os
import subprocess
import sys
import threading

import pytest
import torch
from checks import assert_identical, integers

import nybl

HEADER = (
    "backend,operation,x,w,precision,experts,n,k,m,tile_m,tile_n,tile_k,split_k,"
    "cluster_m,cluster_n,tensormap_update,version\n"
)
SPLIT_8 = "cpu,gemm,f32,f32,full,1,64,4096,4,,,,8,,,,1\n"

# One process, since importing torch takes seconds. A failed import of nybl leaves it unsettled.
ENVIRONMENT = """
import os, pytest, torch
os.environ["NYBL_TUNING"] = "absent.csv"
with pytest.raises(ValueError, match="NYBL_TUNING.*absent.csv"):
    import nybl
del os.environ["NYBL_TUNING"]
import nybl

x, w = torch.ones(4, 4096), torch.ones(64, 4096)
os.environ["NYBL_TUNING"] = "absent.csv"
for _ in range(2):
    with pytest.raises(nybl.Error, match="NYBL_TUNING.*absent.csv"):
        nybl.gemm(x, w)
os.environ["NYBL_TUNING"] = "tuning.csv"
with pytest.warns(UserWarning, match="NYBL_TUNING: skipped tuning.csv:3: .*many") as caught:
    nybl.gemm(x, w)
    assert nybl.explain("gemm", x, w)[0].config.split_k == 8
assert len(caught) == 1
"""


@pytest.mark.once
def test_a_fault_in_nybl_tuning_shows(tmp_path):
    (tmp_path / "tuning.csv").write_text(HEADER + SPLIT_8 + SPLIT_8.replace(",8,", ",many,"))
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    environment = {**os.environ, "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", ENVIRONMENT], env=environment, cwd=tmp_path, check=True)


def test_loading_a_table_during_calls(tmp_path):
    (path := tmp_path / "tuning.csv").write_text(HEADER + SPLIT_8)
    x, w = (integers(rows, 4096, device="cpu", dtype=torch.float32) for rows in (4, 64))
    stop, splits = threading.Event(), set()

    def flip():
        while not stop.is_set():
            nybl.load_tuning(path)
            stop.wait(1e-5)
            nybl.clear_tuning()
            stop.wait(1e-5)

    (thread := threading.Thread(target=flip)).start()
    try:
        for _ in range(500):
            assert_identical(nybl.gemm(x, w), x @ w.T)
            splits.add(nybl.explain("gemm", x, w)[0].config.split_k)
    finally:
        stop.set()
        thread.join()
    assert 8 in splits and len(splits) == 2  # The calls met both tables.


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int4"])
def test_a_row_is_for_one_format(format, tmp_path):
    (tmp_path / "tuning.csv").write_text(HEADER + SPLIT_8.replace("f32,f32", f"f32,{format}"))
    x, w = torch.ones(4, 4096), torch.ones(64, 4096)
    try:
        assert nybl.load_tuning(tmp_path / "tuning.csv") == []
        for other in ("mxfp4", "fp8", "nvfp4", "int4"):
            steps = nybl.explain("gemm", x, nybl.pack(nybl.quantize(w, format=other)))
            assert any(step.config.split_k == 8 for step in steps) == (other == format)
    finally:
        nybl.clear_tuning()

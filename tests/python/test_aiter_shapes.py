"""The shapes, data and strides of aiter's gemm_afp4wfp4 test, matched bit for bit."""

import float64
import pytest
import torch
from checks import column_major, poisoned
from random_data import mxfp4

import nybl

SHAPES = [
    *((1024 * v,) * 3 for v in range(1, 9)),
    *[(4864, 4096, 8192), (9728, 8192, 65536), (4864, 8192, 4160)],
    *((2 ** (v - 1), 4096 * v, 4096 * v) for v in range(1, 6)),
    *(
        (m, n, k)
        for n, k in [(1280, 8192), (8192, 1024)]
        for m in (1, 32, 64, 128, 192, 256, 320, 512, 1024, 2048, 4096, 8192, 16384)
    ),
    *(
        (m, n, k)
        for n, k in [(106496, 16384), (16384, 53248), (18432, 16384), (16384, 16384)]
        for m in (1, 8, 16, 32, 64, 128, 256)
    ),
    *(
        (m, n, k)
        for n, k in [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]
        for m in (1, 2, 4, 8, 16, 32, 64)
    ),
    *[(16, 16384, 6656), (128, 16384, 6656), (256, 3584, 2112)],
    *[(7, 4608, 7168), (7, 7168, 2304), (1, 1, 32)],
]
assert len(SHAPES) == 104

SMALL = [(1, 1, 32), (7, 7168, 2304), (256, 3584, 2112)]
SPREAD = [(32, 1280, 8192), (320, 8192, 1024), (1024, 1024, 1024), (4864, 8192, 4160)]
spread_of_shapes = pytest.mark.parametrize(
    ("device", "shape"),
    [
        *(("cpu", shape) for shape in SMALL[:2]),
        *(pytest.param("cuda", shape, marks=pytest.mark.gpu) for shape in SMALL + SPREAD),
    ],
    ids=str,
)


def check(device, shape, layout="TN", dtypes=(torch.bfloat16,), configs=(None,)):
    m, n, k = shape
    x, w = mxfp4(m, k, device=device), mxfp4(n, k, device=device)
    expected = float64.gemm(x, w)
    x_codes = x.codes if layout[0] == "T" else column_major(x.codes)
    w_codes = w.codes if layout[1] == "N" else column_major(w.codes)
    x = nybl.MXFP4(x_codes, column_major(x.scales, padded_rows=-(-m // 256) * 256))
    w = nybl.MXFP4(w_codes, column_major(w.scales))
    for dtype in dtypes:
        for config in configs:
            out = nybl.gemm(x, w, out=poisoned(m, n, device=device, dtype=dtype), config=config)
            wrong = int((out != expected.to(dtype)).sum())
            assert wrong == 0, f"{dtype}, {config}"


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_shape(shape):
    check("cuda", shape)


@spread_of_shapes
@pytest.mark.parametrize("layout", ["TN", "TT", "NN", "NT"])
def test_layouts_and_types(device, shape, layout):
    check(device, shape, layout, dtypes=(torch.bfloat16, torch.float16))


@spread_of_shapes
def test_split_k(device, shape):
    configs = [nybl.Config(split_k=parts) for parts in (2, 4, 8)]
    check(device, shape, dtypes=(torch.bfloat16, torch.float16), configs=configs)

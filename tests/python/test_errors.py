import pytest
import torch
from checks import poisoned
from random_data import feed_forward, mxfp4, normal

import nybl

x, w = normal(4, 64, device="cpu"), normal(8, 64, device="cpu")
experts, q = normal(2, 8, 64, device="cpu"), mxfp4(8, 64, device="cpu")
ffn, layer = feed_forward(64, 32, device="cpu"), feed_forward(2, 64, 32, device="cpu")
ids, gains = torch.zeros(4, 2, dtype=torch.int32), torch.ones(4, 2)


def ends(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


# Each call gets an output of [4, 8], and must name its operation and the faulty argument.
BAD_CALLS = [
    (r"gemm.*\bx\b.*list", lambda out: nybl.gemm([1.0], w, out=out)),
    (r"gemm.*\bw\b.*NoneType", lambda out: nybl.gemm(x, None, out=out)),
    (r"gemm.*\bx\b.*Packed", lambda out: nybl.gemm(nybl.pack(x), w, out=out)),
    (r"gemm.*\bx\b", lambda out: nybl.gemm(x[0, 0], w)),
    (r"gemm.*\bw\b.*\[2, 8, 64\]", lambda out: nybl.gemm(x, experts, out=out)),
    (r"gemm.*\b[xw]\b.*32", lambda out: nybl.gemm(x, w[:, :32], out=out)),
    (r"gemm.*\bw\b", lambda out: nybl.gemm(x, w.half(), out=out)),
    (r"gemm.*\bx\b.*int8", lambda out: nybl.gemm(x.to(torch.int8), w, out=out)),
    (r"gemm.*\bx\b", lambda out: nybl.gemm(x.double(), w.double(), out=out)),
    (r"gemm.*\bw\b.*meta", lambda out: nybl.gemm(x, w.to("meta"), out=out)),
    (r"gemm.*\bw\b.*sparse", lambda out: nybl.gemm(x, w.to_sparse(), out=out)),
    (r"gemm.*bias.*7", lambda out: nybl.gemm(x, w, torch.ones(7), out=out)),
    (r"gemm.*bias.*float", lambda out: nybl.gemm(x, w, 1.0, out=out)),
    (r"gemm.*out.*\[4, 7\].*\[4, 8\]", lambda out: nybl.gemm(x, w[:7], out=out)),
    (r"gemm.*out", lambda out: nybl.gemm(x, w, out=out[:1].expand(4, 8))),
    (r"gemm.*out", lambda out: nybl.gemm(x.expand(2, 4, 64), w, out=out.expand(2, 4, 8))),
    (r"gemm.*out", lambda out: nybl.gemm(out, torch.ones(8, 8), out=out)),
    (r"gemm.*out", lambda out: nybl.gemm(x, w, out=torch.ones(4, 8, requires_grad=True))),
    (r"gemm.*out_dtype", lambda out: nybl.gemm(x, w, out=out, out_dtype=torch.float16)),
    (r"gemm.*out_dtype.*int32", lambda out: nybl.gemm(x, w, out_dtype=torch.int32)),
    (r"gemm.*precision.*'fast'.*'low'", lambda out: nybl.gemm(x, w, out=out, precision="low")),
    (r"gemm.*batch_invariant", lambda out: nybl.gemm(x, w, out=out, batch_invariant="yes")),
    (r"gemm.*config.*dict", lambda out: nybl.gemm(x, w, out=out, config={"tile_m": 16})),
    (r"(?s)gemm.*config.*tile_m", lambda out: nybl.gemm(x, w, out=out, config=nybl.Config(7))),
    (r"grouped_gemm.*ends", lambda out: nybl.grouped_gemm(x, experts, ends(3, 2), out=out)),
    (r"grouped_gemm.*ends", lambda out: nybl.grouped_gemm(x, experts, ends(3, 5), out=out)),
    (r"grouped_gemm.*ends", lambda out: nybl.grouped_gemm(x, experts, [2, 4], out=out)),
    (r"grouped_gemm.*\bw\b", lambda out: nybl.grouped_gemm(x, w, ends(4), out=out)),
    (r"gemm_list.*ws.*1.*2", lambda out: nybl.gemm_list([x], [w, w], out=[out])),
    (r"gemm_list.*ws\[0\]", lambda out: nybl.gemm_list([x], [q], out=[out])),
    (r"gemm_list.*alpha", lambda out: nybl.gemm_list([x], [w], [1, 2], out=[out])),
    (r"gemm_list.*alpha", lambda out: nybl.gemm_list([x], [w], ["1"], out=[out])),
    (r"gemm_list.*out.*beta", lambda out: nybl.gemm_list([x], [w], beta=1)),
    (r"gemm_list.*out", lambda out: nybl.gemm_list([x, x], [w, w], out=[out, out])),
    (r"swiglu.*ffn", lambda out: nybl.swiglu(x, w)),
    (r"swiglu.*\bx\b.*MXFP4", lambda out: nybl.swiglu(q, ffn)),
    (r"swiglu.*gate", lambda out: nybl.swiglu(x, layer)),
    (r"swiglu.*down", lambda out: nybl.swiglu(x, nybl.FeedForward(w, w, w))),
    (r"moe.*gate", lambda out: nybl.moe(x, ffn, ids, gains)),
    (r"moe.*ids", lambda out: nybl.moe(x, layer, gains, gains)),
    (r"moe.*weights", lambda out: nybl.moe(x, layer, ids, gains[:3])),
    (r"route.*top_k.*65", lambda out: nybl.route(x, 65)),
    (r"route.*top_k.*-1", lambda out: nybl.route(x, -1)),
    (r"route.*scoring.*'tanh'", lambda out: nybl.route(x, 2, "tanh")),
    (r"route.*groups", lambda out: nybl.route(x, 2, groups=5)),
    (r"quantize.*\bx\b.*even", lambda out: nybl.quantize(x[:, :63])),
    (r"quantize.*rounding.*'up'", lambda out: nybl.quantize(x, "up")),
    (r"dequantize.*\bq\b", lambda out: nybl.dequantize(x)),
    (r"dequantize.*dtype", lambda out: nybl.dequantize(q, torch.int8)),
    (r"pack.*\bw\b", lambda out: nybl.pack(x[0])),
    (r"unpack.*\bp\b", lambda out: nybl.unpack(x)),
    (r"MXFP4.*codes.*bfloat16", lambda out: nybl.MXFP4(x, q.scales)),
    (r"MXFP4.*scales.*\[8, 2\].*\[8, 1\]", lambda out: nybl.MXFP4(q.codes, q.scales[:, :1])),
    (r"Config.*tile_m.*0", lambda out: nybl.Config(tile_m=0)),
    (r"Config.*cluster", lambda out: nybl.Config(cluster=2)),
    (r"Config.*tensormap_update", lambda out: nybl.Config(tensormap_update="SMEM")),
    (r"configs.*op.*'conv'", lambda out: nybl.configs("conv", x, w)),
]


@pytest.mark.parametrize(("message", "call"), BAD_CALLS)
def test_bad_call(message, call):
    out = poisoned(4, 8, device="cpu")
    with pytest.raises(nybl.Error, match=message) as caught:
        call(out)
    assert isinstance(caught.value, ValueError)
    assert out.isnan().all()


@pytest.mark.gpu
def test_devices_are_never_mixed():
    with pytest.raises(nybl.Error, match=r"gemm.*cpu"):
        nybl.gemm(x.cuda(), w)
    with pytest.raises(nybl.Error, match=r"gemm.*cpu"):
        nybl.gemm(x.cuda(), nybl.pack(w))
    with pytest.raises(nybl.Error, match=r"grouped_gemm.*ends"):
        nybl.grouped_gemm(x.cuda(), experts.cuda(), ends(2, 4))


@pytest.mark.gpu
def test_float32_inputs_are_for_the_cpu():
    with pytest.raises(nybl.Error, match=r"gemm.*\bx\b"):
        nybl.gemm(x.float().cuda(), w.float().cuda())

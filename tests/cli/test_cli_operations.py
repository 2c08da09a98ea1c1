import pytest

SMALL_LAYER = "--hidden 160 --width 96"
LIST = "--problem_sizes_mnkl '(128,256,64,1), (16,40,1536,1),(0,8,8,1),(24,16,0,1)'"


def test_info_lists_every_back_end(command, backends):
    assert set(backends) == {"cpu", "hopper", "gfx950"}
    assert backends["cpu"]["devices"] == ["cpu"]
    text = command.run("info").stdout
    assert all(backend["description"] in text for backend in backends.values())


def test_the_default_device_is_a_gpu_if_there_is_one(command, backends):
    devices = backends["hopper"]["devices"] + backends["gfx950"]["devices"] + ["cpu"]
    assert command.checked("gemm --shape 8 32 64")["device"] == devices[0]


@pytest.mark.parametrize("layout", ["TN", "TT", "NN", "NT"])
def test_mxfp4_is_exact_in_every_layout(command, target, layout):
    report = command.checked(f"gemm --device {target} --shape 33 72 736 --layout {layout}")
    assert not report["packed"]
    assert report["check"]["tolerance"] == 0
    assert report["check"]["compared"] == 33 * 72


@pytest.mark.parametrize(
    ("flags", "types"),
    [
        ("--out f16 --split-k 2", ("mxfp4", "mxfp4", "f16")),
        ("--scales 117 127 --precision fast --out f32", ("mxfp4", "mxfp4", "f32")),
        ("--x bf16 --bias --out f32", ("bf16", "mxfp4", "f32")),
        ("--x bf16 --precision fast", ("bf16", "mxfp4", "bf16")),
        ("--w F16 --batch-invariant", ("f16", "f16", "f16")),
    ],
)
def test_gemm_types(command, target, flags, types):
    report = command.checked(f"gemm --device {target} --shape 5 130 1024 {flags}")
    assert (report["x"], report["w"], report["out"]) == types


@pytest.mark.parametrize("shape", ["0 8 32", "8 0 32", "8 8 0", "1 1 2"])
def test_degenerate_shapes(command, shape):
    check = command.checked(f"gemm --device cpu --x bf16 --shape {shape}")["check"]
    assert check["compared"] == check["elements"]


def test_a_large_product_is_sampled(command, target):
    check = command.checked(f"gemm --device {target} --shape 300 1000 512")["check"]
    assert 0 < check["compared"] < check["elements"] == 300 * 1000


def test_rates_follow_from_the_time(command, target):
    report = command.json(f"gemm --device {target} --shape 4 64 256 --x bf16 --iterations 3")
    moved = 4 * 256 * 2 + 64 * (128 + 8) + 4 * 64 * 2
    assert report["tflops"] * report["microseconds"] == pytest.approx(2 * 4 * 64 * 256 / 1e6)
    assert report["gigabytes_per_second"] * report["microseconds"] == pytest.approx(moved / 1e3)
    assert report["weight_copies"] > 1


def test_checking_and_timing_can_each_be_left_out(command):
    assert "microseconds" not in command.json("gemm --shape 4 32 32 --iterations 0")
    assert command.json("gemm --shape 4 32 32 --no-check")["check"] is None


def test_text_report(command):
    text = command.run("gemm --device cpu --shape 4 32 64").stdout
    for part in ("m 4, n 32, k 64", "passed", " us", "TFLOP/s", "GB/s"):
        assert part in text


@pytest.mark.parametrize(
    "flags",
    [
        "--num_groups 4 --ab_dtype Float16 --c_dtype Float32 --acc_dtype Float32 --use_cold_l2",
        "--a_major m --b_major n --c_major m --alpha 2 --beta 3",
        "--alpha 0.3 --beta -1.1",
        "--device_list --a_dtype Float16 --b_dtype Float16",
    ],
)
def test_problem_lists(command, target, flags):
    report = command.json(f"grouped --device {target} {LIST} {flags} --iterations 2")
    assert report["problems"] == 4
    assert report["check"]["compared"] == 128 * 256 + 16 * 40 + 24 * 16


@pytest.mark.parametrize("mode", ["SMEM", "GMEM"])
def test_hopper_list_flags(command, gpu, mode):
    flags = f"--tile_shape_mn 128,256 --cluster_shape_mn 2,1 --tensormap_update_mode {mode}"
    report = command.checked(f"grouped --device {gpu} {LIST} {flags}")
    assert mode.lower() in report["config"]


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("--model qwen3-30b-a3b", (40, 192, 160, 128, "bf16")),
        ("--model gpt-oss-20b --projection down --x mxfp4", (20, 160, 96, 32, "mxfp4")),
    ],
)
def test_routed_products(command, target, flags, sizes):
    report = command.checked(f"grouped --device {target} --tokens 5 {SMALL_LAYER} {flags}")
    assert tuple(report[key] for key in ("m", "n", "k", "experts", "w")) == sizes
    assert report["check"]["compared"] == report["check"]["elements"]


@pytest.mark.parametrize(
    "flags", ["--tile-m 16 --tile-n 64 --tile-k 64", "--model gpt-oss-20b", "--x f16 --no-pack"]
)
def test_swiglu(command, target, flags):
    report = command.checked(f"swiglu --device {target} --tokens 19 {SMALL_LAYER} {flags}")
    assert report["check"]["compared"] == 19 * 160


@pytest.mark.parametrize(
    ("flags", "experts"),
    [
        ("--model gpt-oss-20b", 32),
        ("--model gpt-oss-20b --precision fast", 32),
        ("--model deepseek-v3", 256),
        ("--model deepseek-v4-flash --experts 7", 7),
    ],
)
def test_moe(command, target, flags, experts):
    report = command.checked(f"moe --device {target} --tokens 9 {SMALL_LAYER} {flags}")
    assert report["experts"] == experts
    assert report["top_k"] <= report["used_experts"] <= experts


@pytest.mark.parametrize("gate", ["", "--no-gate"])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu2", "situ", "swiglustep"])
def test_activations(command, target, activation, gate):
    flags = f"--tokens 3 {SMALL_LAYER} --activation {activation} {gate}"
    report = command.checked(f"moe --device {target} {flags}")
    assert (report["activation"], report["gated"]) == (activation, not gate)
    flops = 2 * 3 * 4 * (2 if gate else 3) * 160 * 96
    assert report["tflops"] * report["microseconds"] == pytest.approx(flops / 1e6)


def test_a_models_own_activation_runs_without_a_gate(command):
    layer = f"--model gpt-oss-20b --tokens 3 {SMALL_LAYER} --no-gate"
    assert not command.checked(f"swiglu {layer}")["gated"]
    assert command.checked(f"grouped {layer}")["n"] == 96

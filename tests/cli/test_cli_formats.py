import pytest

LAYER = "--tokens 5 --hidden 256 --width 128"
SCALINGS = [
    ("--w fp8", ([128, 128], "f32", False)),
    ("--w fp8 --block 32,64 --scale-type e8m0 --no-pack", ([32, 64], "e8m0", False)),
    ("--w fp8 --block 1,0", ([1, 0], "f32", False)),
    ("--w nvfp4", None),
    ("--w int4", ([1, 32], "bf16", False)),
    ("--w int4 --group 128 --zeros --scale-type f16 --x f16", ([1, 128], "f16", True)),
]


@pytest.mark.parametrize(("flags", "scaling"), SCALINGS)
@pytest.mark.parametrize(
    "operation",
    [
        "gemm --shape 5 300 256 --out f32",
        f"grouped {LAYER} --experts 6",
        f"swiglu {LAYER}",
        f"moe {LAYER} --experts 6",
    ],
)
def test_every_operation_takes_every_format(command, target, operation, flags, scaling):
    arguments = f"{operation} --device {target} {flags}"
    report = command.checked(arguments)
    assert report["w"] == flags.split()[1]
    assert report["check"]["compared"] == report["check"]["elements"] > 0
    assert tuple(report.get("scaling", {}).values()) == (scaling or ())
    if target == "cpu":
        explained = command.json(f"{arguments} --explain")
        assert any(step["kernel"] == "gemm" for step in explained.pop("steps"))
        assert explained == {key: report[key] for key in explained}


@pytest.mark.parametrize(
    ("arguments", "types"),
    [
        ("gemm --shape 5 130 333 --x fp8", ("fp8", "fp8", "bf16")),
        ("gemm --shape 5 130 333 --w fp8 --layout NT", ("bf16", "fp8", "bf16")),
        (f"grouped {LAYER} --experts 4 --x fp8", ("fp8", "fp8", "bf16")),
        (f"swiglu {LAYER} --model kimi-k2.6 --x f16", ("f16", "int4", "f16")),
        (f"swiglu {LAYER} --model inkling --w bf16", ("bf16", "bf16", "bf16")),
    ],
)
def test_types_that_are_left_out_follow_the_others(command, target, arguments, types):
    report = command.checked(f"{arguments} --device {target}")
    assert (report["x"], report["w"], report["out"]) == types


@pytest.mark.parametrize("flags", ["--w fp8", "--w int4 --zeros"])
def test_a_sample_of_rows_keeps_their_scales(command, flags):
    check = command.checked(f"gemm --device cpu --shape 300 1000 512 --out f32 {flags}")["check"]
    assert check["tolerance"] == 2e-5
    assert 0 < check["compared"] < check["elements"]


def test_rates_count_every_part_of_the_weights(command):
    report = command.checked("gemm --device cpu --shape 4 64 256 --w int4 --zeros")
    moved = 4 * 256 * 2 + 64 * (128 + 8 * 2 + 8) + 4 * 64 * 2
    assert report["gigabytes_per_second"] * report["microseconds"] == pytest.approx(moved / 1e3)


def test_the_text_report_names_the_scaling(command):
    text = command.run("gemm --device cpu --w int4 --group 0 --zeros --explain").stdout
    assert "bf16 x packed int4" in text
    assert "bf16 for blocks of 1 x all, with zeros" in text


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("deepseek-v3.2", ("fp8", "silu", True, 7168, 2048, 256, 8)),
        ("gemma-4-26b", ("bf16", "gelu_tanh", True, 2816, 704, 128, 8)),
        ("kimi-k2.6", ("int4", "silu", True, 7168, 2048, 384, 8)),
        ("kimi-k3", ("mxfp4", "situ", True, 3584, 3072, 896, 16)),
        ("nemotron-3-super", ("nvfp4", "relu2", False, 1024, 2688, 512, 22)),
        ("step-3.7-flash", ("fp8", "swiglustep", True, 4096, 1280, 288, 8)),
    ],
)
def test_a_model_brings_its_format_and_activation(command, model, expected):
    report = command.json(f"moe --device cpu --model {model} --explain")
    keys = ("w", "activation", "gated", "hidden", "width", "experts", "top_k")
    assert tuple(report[key] for key in keys) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gemm --x int4", "--x"),
        ("moe --x fp8", "--x"),
        ("gemm --out fp8", "--out"),
        ("gemm --block 64,64", "--block: expected --w fp8"),
        ("gemm --w fp8 --group 64", "--group: expected --w int4"),
        ("gemm --w nvfp4 --zeros", "--zeros: expected --w int4"),
        ("gemm --w int4 --scale-type e8m0", "--scale-type: expected --w fp8"),
        ("gemm --shape 1 2 33 --w nvfp4", "even K"),
        ("gemm --shape 1 2 48 --w int4", "groups of 32 must divide K, got 48"),
        ("gemm --shape 1 2 96 --w int4 --group 48", "multiple of 32"),
        ("gemm --shape 1 64 128 --w fp8 --block 1,32", "one whole row"),
        ("gemm --shape 1 2 32 --x fp8 --w int4", "expected type fp8"),
    ],
)
def test_bad_arguments(command, arguments, message):
    assert message in command.error(arguments)

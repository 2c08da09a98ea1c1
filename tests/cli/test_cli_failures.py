import pytest

LAYER = "--tokens 3 --hidden 64 --width 32 --out f32"
OPERATIONS = [
    "gemm --shape 7 40 64 --out f32",
    "gemm --shape 7 40 64 --x bf16 --out f32",
    "gemm --shape 7 40 64 --x fp8 --out f32",
    "grouped --problem_sizes_mnkl (8,8,8,1),(5,24,16,1) --c_dtype Float32",
    f"grouped {LAYER}",
    f"swiglu {LAYER}",
    f"moe {LAYER}",
]


def check_with_fault(command, arguments, fault):
    report = command.json(
        f"{arguments} --device cpu --no-pack --iterations 1",
        status=0 if fault == "none" else 1,
        **command.fault(fault),
    )
    assert ("microseconds" in report) == report["check"]["passed"] == (fault == "none")
    return report["check"]


@pytest.mark.parametrize("arguments", OPERATIONS)
def test_one_wrong_element_fails_the_check(command, arguments):
    check_with_fault(command, arguments, "none")
    check = check_with_fault(command, arguments, "last_element")
    assert check["error"] > check["tolerance"]


@pytest.mark.parametrize("fault", ["last_element", "unwritten"])
def test_a_sampled_check_sees_the_corner_and_every_unwritten_element(command, fault):
    check = check_with_fault(command, "gemm --shape 2000 1500 2 --out f32", fault)
    assert check["compared"] < check["elements"]
    assert check["unwritten"] == (fault == "unwritten")


@pytest.mark.parametrize(
    ("problems", "expected", "column"),
    [
        ("", "'('", 0),
        ("(1,2,3)", "','", 6),
        ("(1,2,3,2)", "L = 1", 7),
        ("(1,2,3,1", "')'", 8),
        ("(1,2,3,1)(1,2,3,1)", "','", 9),
        ("(1,2,3,1), (4,x,6,1)", "a size", 14),
        ("(1,-2,3,1)", "a size", 3),
        ("(1,2,99999999999,1)", "a size", 5),
    ],
)
def test_a_malformed_list_is_pointed_at(command, problems, expected, column):
    message, excerpt, caret = command.error(
        f"grouped --problem_sizes_mnkl '{problems}'"
    ).splitlines()
    assert f"expected {expected}" in message
    assert excerpt == "  " + problems
    assert caret == "  " + " " * column + "^"


def test_a_long_list_is_quoted_near_its_fault(command):
    problems = "(8,8,8,1)," * 300 + "(8;8,8,1)" + ",(8,8,8,1)" * 300
    message, excerpt, caret = command.error(
        f"grouped --problem_sizes_mnkl '{problems}'"
    ).splitlines()
    assert "after 300 " in message
    assert len(excerpt) < 80
    assert excerpt[caret.index("^")] == ";"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "expected a subcommand"),
        ("gemm --shape 1 2", "--shape"),
        ("gemm --shape 1 2 3000000000", "--shape"),
        ("gemm --shape 1 2 33", "even K"),
        ("gemm --shape 2147483647 2147483647 2 --out f32", "cannot be allocated"),
        ("gemm --layout XY", "TN"),
        ("gemm --out mxfp4", "--out"),
        ("gemm --scales 127 124", "--scales"),
        ("gemm --device tpu", "expected one of auto, cpu"),
        ("gemm --device cuda:99", "hopper: "),
        ("gemm --shape 4 32 64 --tile-m 7", "tile_m"),
        ("gemm --shape 4 32 64 --x f16 --w bf16", "bf16"),
        ("grouped --num_groups 2", "has 3 problems"),
        ("grouped --a_dtype Float16 --b_dtype BFloat16", "the same"),
        ("grouped --tokens 4 --c_dtype Float32", "--c_dtype is for a list"),
        ("grouped --problem_sizes_mnkl (8,8,9,1) --device_list", "16 bytes"),
        ("grouped --device_list --explain", "--device_list"),
        ("gemm --device cuda:99 --explain", "hopper: "),
        ("swiglu --activation tanh", "gelu_tanh"),
        ("moe --model gpt-5", "gpt-oss-20b"),
        ("moe --model qwen3.5-0.8b", "dense"),
        ("moe --experts 2", "--top-k"),
        ("tune", "--shape N K or --model"),
        ("tune --shape 1 32 64", "--tokens gives M"),
    ],
)
def test_bad_arguments(command, arguments, message):
    assert message in command.error(arguments)

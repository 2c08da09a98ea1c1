from concurrent.futures import ThreadPoolExecutor

import pytest

QUICK = "--iterations 1 --warmup 0 --warm"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuning.csv"


@pytest.fixture
def tune(command, file):
    def tune(flags, device="cpu"):
        return command.json(f"tune --device {device} --file {file} {QUICK} {flags}")["shapes"]

    return tune


def rows(file):
    return [line for line in file.read_text().splitlines() if line.startswith(("cpu", "hopper"))]


def test_every_shape_gets_a_row_that_the_library_loads(command, target, tune, file):
    shapes = tune("--shape 64 512 --shape 32 256 --tokens 1,16", target)
    assert [(shape["m"], shape["n"]) for shape in shapes] == [(1, 64), (16, 64), (1, 32), (16, 32)]
    for shape in shapes:
        assert shape["configs"] > 1
        assert 0 < shape["best_microseconds"] <= shape["default_microseconds"]
    assert len(rows(file)) == 4
    result = command.run(f"gemm --device {target} --x bf16 --shape 9 64 512", NYBL_TUNING=str(file))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("flags", "operations"),
    [
        ("--model qwen3.5-0.8b", ["swiglu", "swiglu_down"]),
        ("--model gpt-oss-20b --experts 4", ["moe", "moe_down"]),
        ("--model mixtral-8x7b --grouped", ["grouped_gemm"] * 2),
    ],
)
def test_models(tune, file, flags, operations):
    shapes = tune(f"{flags} --hidden 96 --width 64 --tokens 2")
    assert [shape["operation"] for shape in shapes] == [
        name for name in operations if not name.endswith("_down")
    ]
    assert [row.split(",")[1] for row in rows(file)] == operations


def test_each_format_gets_a_row_of_its_own(command, tune, file):
    for flags in ("--w fp8", "--x fp8", "--w nvfp4", "--w int4 --group 64 --zeros"):
        tune(f"--shape 32 128 --tokens 2 {flags}")
    types = [" ".join(row.split(",")[2:4]) for row in rows(file)]
    assert types == ["bf16 fp8", "fp8 fp8", "bf16 nvfp4", "bf16 int4"]
    result = command.run("gemm --device cpu --w int4 --shape 2 32 128", NYBL_TUNING=str(file))
    assert (result.returncode, result.stderr) == (0, "")


def test_tuning_again_replaces_its_own_rows_only(tune, file):
    tune("--shape 32 64 --tokens 1,4")
    untouched = rows(file)[0]
    tune("--shape 32 64 --tokens 3,8")
    assert len(rows(file)) == 3
    assert untouched in rows(file)
    assert list(file.parent.iterdir()) == [file]


def test_what_a_user_added_stays(tune, file):
    tune("--shape 32 64 --tokens 1,2")
    header, first, second = file.read_text().splitlines()
    start = f"Größen\r\n{header},notes\r\n#{first}\r\n".encode()
    file.write_bytes(start + f'{second},"fast, I think"\r\n'.encode())
    tune("--shape 32 64 --tokens 1,2")
    assert file.read_bytes().startswith(start)
    kept, added = file.read_bytes().removeprefix(start).splitlines(keepends=True)
    assert kept.endswith(b',1,"fast, I think"\r\n')
    assert added.startswith(b"cpu,gemm,bf16,mxfp4,full,1,32,64,1,")
    assert added.endswith(b",1,\r\n")


def test_six_at_once_lose_no_row(command, file):
    def tune(n):
        flags = f"--device cpu --file {file} {QUICK} --shape {n} 64 --tokens 1,2,4,8"
        command.json(f"tune {flags}", OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(tune, range(16, 112, 16)))
    assert len(set(rows(file))) == 24
    assert list(file.parent.iterdir()) == [file]


def test_a_tilde_is_the_home_folder(command, file):
    path, home = f"~/{file.name}", str(file.parent)
    command.json(f"tune --device cpu --file={path} {QUICK} --shape 32 64 --tokens 1", HOME=home)
    assert len(rows(file)) == 1
    result = command.run("gemm --device cpu --shape 1 32 64", NYBL_TUNING=path, HOME=home)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_bad_row_is_named_and_never_lost(command, tune, file):
    tune("--shape 32 64 --tokens 1")
    text = file.read_text() + rows(file)[0].replace("gemm", "conv") + "\n"
    file.write_text(text)
    place = f"{file}:{len(text.splitlines())}:"
    assert place in command.error(f"tune --file {file} --shape 32 64")
    assert file.read_text() == text
    result = command.run("gemm --shape 1 32 64", NYBL_TUNING=str(file))
    assert result.returncode == 0
    assert place in result.stderr


def test_another_kind_of_file_is_not_overwritten(command, file):
    file.write_text("Dear diary\n")
    assert str(file) in command.error(f"tune --file {file} --shape 32 64")
    assert file.read_text() == "Dear diary\n"


def test_a_wrong_config_stops_the_sweep(command, file):
    flags = f"--device cpu --file {file} --shape 32 64 --tokens 2 --out f32 --no-pack"
    result = command.run(f"tune {flags}", **command.fault("last_element"))
    assert result.returncode == 1
    assert "tile_m" in result.stderr
    assert not file.exists()

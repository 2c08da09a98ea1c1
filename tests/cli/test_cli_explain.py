import pytest


def products(report):
    return [step for step in report["steps"] if step["kernel"] == "gemm"]


@pytest.fixture(params=["cpu", "hopper"])
def device(request, backends):
    """A back end is enough: it need not have a device."""
    if not backends[request.param]["built"]:
        pytest.skip(backends[request.param]["description"])
    return "cpu" if request.param == "cpu" else "cuda"


def test_the_steps_follow_the_flags(command, device):
    flags = f"gemm --device {device} --shape 16 256 4096 --w bf16 --tile-m 16 --explain"
    (whole,) = command.json(f"{flags} --split-k 1")["steps"]
    (split,) = command.json(f"{flags} --split-k 4")["steps"]
    assert whole["reduction"] == "" != split["reduction"]
    assert "tile_m=16" in split["config"] and "split_k=4" in split["config"]
    assert split["blocks"] > 0 and not split["is_conditional"]


def test_a_layer_larger_than_any_memory_is_explained(command, device):
    layer = "--model deepseek-v4-pro --experts 4096 --hidden 65536 --width 65536"
    report = command.json(f"moe --device {device} {layer} --explain")
    assert len(products(report)) == 2
    assert report["steps"][-1]["kernel"] == "combine"
    assert "check" not in report and "microseconds" not in report


@pytest.mark.parametrize("operation", ["gemm --no-pack", "grouped", "grouped --tokens 4", "swiglu"])
def test_text_has_a_line_for_each_step(command, device, operation):
    flags = f"{operation} --device {device} --explain"
    steps = command.json(flags)["steps"]
    lines = [line for line in command.run(flags).stdout.splitlines() if line.startswith("step ")]
    assert len(lines) == len(steps) > 0
    for line, step in zip(lines, steps, strict=True):
        assert step["kernel"] in line and step["tier"] in line


def test_it_describes_the_call_that_would_run(command):
    flags = "swiglu --device cpu --tokens 5 --hidden 160 --width 96 --w mxfp4 --precision fast"
    explained, run = command.json(f"{flags} --explain"), command.checked(flags)
    tier = "bf16" if "amx, " in command.run("info").stdout else "int8"
    assert [step["tier"] for step in explained.pop("steps")] == [tier, tier]
    assert explained == {key: run[key] for key in explained}

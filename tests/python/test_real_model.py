import re
import subprocess
import sys

import huggingface_hub
import pytest
from checks import assert_identical
from test_examples import ROOT, run
from tiny_models import PROMPT, load
from transformers import AutoTokenizer

pytestmark = pytest.mark.once


@pytest.fixture
def granite():
    try:
        return huggingface_hub.snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hub cannot be reached")


def test_granite_is_saved_and_loaded_with_and_without_nybl(granite, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = load(granite, "mxfp4").requires_grad_(False)
    with pytest.warns(UserWarning, match="no rule for stacking"):
        model.save_pretrained(tmp_path)
    assert_identical(load(tmp_path).requires_grad_(False)(PROMPT).logits, model(PROMPT).logits)

    AutoTokenizer.from_pretrained(granite).save_pretrained(tmp_path)
    script = ROOT / "examples/load_without_nybl.py"
    command = [sys.executable, "-I", script, tmp_path, "The capital of France is"]
    assert "Paris" in subprocess.check_output(command, text=True)


@pytest.mark.usefixtures("granite")
def test_granite(tmp_path, monkeypatch, capsys):
    text, layer = tmp_path / "text.txt", tmp_path / "layer.safetensors"
    text.write_text(
        "The train left the station at seven in the morning, and by noon it had reached the coast. "
        "Most of the passengers got off there, but a few stayed on until the end of the line."
    )
    options = ["--text", text, "--reply-tokens", 10, "--save", layer]
    run("examples/real_model.py", monkeypatch, *options)
    output = capsys.readouterr().out
    assert "Canberra" in output
    assert float(re.search(r"Perplexity on \d+ tokens: (\S+)", output)[1]) < 15
    run("examples/real_model.py", monkeypatch, "--load", layer)
    assert capsys.readouterr().out.strip() == output.splitlines()[-1]

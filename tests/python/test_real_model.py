import re

import huggingface_hub
import pytest
from test_examples import run

pytestmark = pytest.mark.once


def test_granite(tmp_path, monkeypatch, capsys):
    try:
        huggingface_hub.snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hub cannot be reached")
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

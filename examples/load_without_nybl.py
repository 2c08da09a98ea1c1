"""Loads a save of a family such as Granite with transformers and compressed-tensors alone.

python examples/load_without_nybl.py granite-mxfp4 "The capital of France is"

transformers decodes experts only inside a rule that stacks them, and a family whose own checkpoints
fuse their experts has no such rule. This gives it one.
"""

import sys
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter


def load(folder: str) -> Any:
    config = AutoConfig.from_pretrained(folder)
    if refusal := vars(config).pop("transformers_weights", None):
        if "no rule for stacking" not in refusal:
            raise SystemExit(refusal)
        gate, up, down = (f".experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
        stack, join = MergeModulelist(dim=0), Concatenate(dim=1)
        rules = [
            *(conversion_mapping.get_checkpoint_conversion_mapping(config.model_type) or ()),
            WeightConverter([gate, up], ".experts.gate_up_proj", [stack, join]),
            WeightConverter(down, ".experts.down_proj", [stack]),
        ]
        conversion_mapping.register_checkpoint_conversion_mapping(
            config.model_type, rules, overwrite=True
        )
    model, faults = AutoModelForCausalLM.from_pretrained(
        folder, config=config, output_loading_info=True
    )
    if faults["missing_keys"]:
        raise SystemExit(f"transformers did not load {sorted(faults['missing_keys'])}")
    return model


if __name__ == "__main__":
    folder, prompt = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = load(folder).generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8)
    print(tokenizer.decode(tokens[0]))

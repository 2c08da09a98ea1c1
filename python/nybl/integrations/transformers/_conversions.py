"""transformers' rules for renaming, merging and splitting tensors, applied to quantised ones."""

from typing import Any

# A quantised matrix is always [..., N, K], so of transformers' steps only these make sense for it.
_MOVING_ROWS = {
    "Chunk",
    "Concatenate",
    "ErnieFuseAndSplitTextVisionExperts",
    "Interleave",
    "MergeModulelist",
    "PermuteForRope",
}


def steps_of(rule: Any) -> list[str]:
    """A rule that only renames has none."""
    return [type(step).__name__ for step in getattr(rule, "operations", ())]


def for_quantized(rules: list[Any]) -> list[Any]:
    return [rule for rule in rules if set(steps_of(rule)) <= _MOVING_ROWS]


def stacks_experts(rule: Any) -> bool:
    """Whether transformers also applies the rule to compressed-tensors' names."""
    sources = rule.source_patterns
    is_plain = all("experts" in source and source.endswith(".weight") for source in sources)
    return is_plain and "MergeModulelist" in steps_of(rule)


def converter_for(name: str, rules: list[Any]) -> Any:
    """The rule, if any, that makes this parameter by more than renaming."""
    converters = (rule for rule in rules[::-1] if steps_of(rule))
    return next((r for r in converters if r.reverse_transform().rename_source_key(name)[1]), None)


def rules_for_linear_experts() -> list[Any]:
    """Quantisers make a Linear of each expert's matrix, even in a family that stores them fused."""
    from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

    gate, up, down = (f".experts.*.{role}_proj.weight" for role in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], ".experts.gate_up_proj", [MergeModulelist(), Concatenate(1)]),
        WeightConverter(down, ".experts.down_proj", [MergeModulelist()]),
    ]


def _family_rules(model: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    rules = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if not isinstance(rule, PrefixChange)]


def rules_for_saving(model: Any) -> list[Any]:
    """Those that loaded the model, or else its family's. Saving applies them in reverse."""
    rules = getattr(model, "_weight_conversions", None)
    rules = _family_rules(model) if rules is None else rules
    # Such a step does nothing in reverse but look up a parameter, which may have been replaced.
    return [
        rule
        for rule in rules
        if not any(getattr(step, "check_dims", False) for step in getattr(rule, "operations", ()))
    ]


def rules_for_saving_quantized(model: Any) -> list[Any]:
    """Experts that came fused are split too where transformers can stack them again."""
    rules = for_quantized(rules_for_saving(model))
    if any(map(stacks_experts, rules)):
        return rules
    return rules + list(filter(stacks_experts, _family_rules(model)))

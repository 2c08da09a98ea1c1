"""transformers' rules for renaming and merging a checkpoint's tensors, extended to MXFP4's."""

from typing import Any

from nybl.integrations.transformers._layout import SCALES_OF


def steps_of(rule: Any) -> list[Any]:
    return list(getattr(rule, "operations", ()))


def with_mxfp4(rules: list[Any]) -> list[Any]:
    """What holds for a matrix also holds for its codes and its scales."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    extended = []
    for rule in rules:
        sources = [pattern.removesuffix("$") for pattern in rule._original_source_patterns]
        targets = [pattern.removesuffix("$") for pattern in rule._original_target_patterns]
        is_for_matrices = all(source.endswith("weight") for source in sources)
        if is_for_matrices and type(rule) in (WeightConverter, WeightRenaming):
            for suffix in ("_packed", SCALES_OF["_packed"]):
                patterns = ([name + suffix for name in names] for names in (sources, targets))
                twin = type(rule)(*patterns, *filter(None, [steps_of(rule)]))
                twin.scope_prefix, twin.base_model_prefix = (
                    rule.scope_prefix,
                    rule.base_model_prefix,
                )
                extended.append(twin)
        extended.append(rule)
    return extended


def rules_for_saving(model: Any) -> list[Any]:
    """Those that loaded the model, or else its family's. Saving applies them in reverse."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]
    # Such a step does nothing in reverse but look up a parameter, which may have been replaced.
    rules = [r for r in rules if not any(getattr(s, "check_dims", False) for s in steps_of(r))]
    return with_mxfp4(rules)

"""The experts implementation "nybl", which reads a model's own weights where they are."""

from collections.abc import Callable
from functools import wraps
from types import FunctionType, NoneType
from typing import Any

from torch import Tensor, nn

from nybl._C import Error
from nybl._layers import Layer
from nybl.integrations.transformers._recognize import Recipe, recognize

_SETTING = (int, float, NoneType, FunctionType, nn.Module)


def _setting(value: Any) -> Any:
    return type(value) if isinstance(value, nn.Module) else value


def _recipe(experts: Any) -> Recipe:
    """The module keeps it for as long as its settings stay as they were when it was compared."""
    recipe, settings = getattr(experts, "_nybl_recipe", (None, ()))
    if recipe is None or not all([_setting(getattr(experts, k)) == v for k, v in settings]):
        recipe = recognize(experts)
        settings = tuple(
            (name, _setting(value))
            for name, value in (vars(experts) | experts._modules).items()
            if isinstance(value, _SETTING) and name != "training" and not name.startswith("_")
        )
        experts._nybl_recipe = (recipe, settings)
    return recipe


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    recipe = _recipe(experts)
    ffn = recipe.feed_forward({name: getattr(experts, name) for name in recipe.layout.names})
    return recipe.layer.compute(ffn, "full", hidden_states, top_k_index, top_k_weights)


def _check_experts(model: nn.Module) -> None:
    for name, module in model.named_modules():
        module = module.get_base_layer() if hasattr(module, "base_layer") else module  # peft's
        try:
            if hasattr(module, "has_gate"):
                _recipe(module)
            elif name.rpartition(".")[2] == "experts" and not isinstance(module, Layer):
                raise Error("it does not use transformers' experts interface; try nybl.accelerate")
        except Error as reason:
            raise Error(
                f'experts_implementation="nybl" cannot run {name}, a {type(module).__name__}: '
                f"{reason}"
            ) from None


def checking_on_load(post_init: Callable[..., None]) -> Callable[..., None]:
    @wraps(post_init)
    def check_and_finish(model: Any) -> None:
        if model.config._experts_implementation == "nybl":
            _check_experts(model)
        post_init(model)

    return check_and_finish


def checking_on_choice(choose: Callable[..., None]) -> Callable[..., None]:
    @wraps(choose)
    def check_and_choose(model: Any, experts_implementation: str | dict[str, str]) -> None:
        choice = experts_implementation
        if "nybl" in (choice.values() if isinstance(choice, dict) else [choice]):
            _check_experts(model)
        choose(model, choice)

    return check_and_choose

"""The layouts of one MXFP4 matrix: where each writer puts its codes and its scales."""

from collections.abc import Container, Sequence

from torch import Tensor

from nybl import MXFP4, Error
from nybl.checkpoints._store import Store


def read_mxfp4(store: Store, name: str, shape: Sequence[int] | None = None) -> MXFP4:
    codes_name, scales_name = _stored_names(name, store.locations(name))
    q = store.read(codes_name)
    if isinstance(q, Tensor):
        q = _with_scales(store, codes_name, q, scales_name)
    store.check_shape(codes_name, q.shape, shape)
    return q


def _stored_names(name: str, stored: Container[str]) -> tuple[str, str]:
    layouts = (
        (f"{name}.blocks", f"{name}.scales"),  # gpt-oss, original
        (f"{name}_blocks", f"{name}_scales"),  # gpt-oss, Hugging Face
        (f"{name}_packed", f"{name}_scale"),  # compressed-tensors
        (name, f"{name}_scale"),  # Quark; GGUF has no separate scales
        (name, f"{name.removesuffix('weight')}scale"),  # DeepSeek-V4
    )
    # Where none is whole, the nearest one lets the error name what is missing.
    return max(layouts, key=lambda pair: (pair[0] in stored, pair[1] in stored, pair[0] == name))


def _with_scales(store: Store, codes_name: str, codes: Tensor, scales_name: str) -> MXFP4:
    if codes.element_size() != 1:
        raise store.fault(codes_name, f"expected MXFP4 codes, got {codes.dtype}")
    scales = store.tensor(scales_name)
    if codes_name.endswith("blocks"):
        store.check_shape(codes_name, codes.shape, (*scales.shape, 16))
        codes = codes.flatten(-2)
    try:
        return MXFP4(codes, scales)
    except Error as error:
        raise store.fault(codes_name, f"with {scales_name}: {error}") from None

"""One reader for each kind of file. Both map the file, and raise ValueError if it is damaged."""

from pathlib import Path

import torch
from torch import Tensor

from nybl._operands import BLOCK, MXFP4


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open

        try:
            self._file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise ValueError(error) from error
        self._names: dict[str, None] = dict.fromkeys(self._file.keys())

    def names(self) -> list[str]:
        return list(self._names)

    def read(self, name: str) -> Tensor:
        if name not in self._names:
            raise ValueError("the index names this file, but there is no such tensor in it")
        tensor: Tensor = self._file.get_tensor(name)
        return tensor


class GgufFile:
    def __init__(self, path: Path) -> None:
        from gguf import GGUFReader

        self._tensors = {tensor.name: tensor for tensor in GGUFReader(path).tensors}

    def names(self) -> list[str]:
        return list(self._tensors)

    def read(self, name: str) -> Tensor | MXFP4:
        """MXFP4 as it is, and any other type as float32."""
        import gguf

        stored = self._tensors[name]
        if stored.tensor_type != gguf.GGMLQuantizationType.MXFP4:
            try:
                return torch.tensor(gguf.dequantize(stored.data, stored.tensor_type), device="cpu")
            except NotImplementedError as error:
                raise ValueError(error) from error
        # A block is its scale, then 16 bytes in which byte j holds elements j and j + 16.
        blocks = torch.tensor(stored.data, device="cpu").unflatten(-1, (-1, 1 + BLOCK // 2))
        even, odd = blocks[..., 1::2], blocks[..., 2::2]
        codes = torch.cat([(even & 0x0F) | (odd << 4), (even >> 4) | (odd & 0xF0)], -1)
        return MXFP4(codes.flatten(-2), blocks[..., 0].contiguous())

"""The GGUF container. The file is mapped, and damage is a ValueError."""

import re
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from nybl import MXFP4, Error


class GgufFile:
    def __init__(self, path: Path) -> None:
        from gguf import GGUFReader

        self._path = path
        self._reader = GGUFReader(path)
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}

    def names(self) -> list[str]:
        return list(self._tensors)

    def shards(self) -> list[Path]:
        """Any shard of a split file stands for all of them, whether or not they are there."""
        count = self.metadata("split.count") or 1
        if count == 1:
            return [self._path]
        ending = f"-of-{count:05}.gguf"
        name = re.fullmatch(rf"(.*)-\d{{5}}{ending}", self._path.name)
        if name is None:
            raise Error(
                f"{self._path}: it is one of {count} shards, so expected a name that ends like "
                f"-00001{ending}, by which to find the others"
            )
        return [self._path.with_name(f"{name[1]}-{n:05}{ending}") for n in range(1, count + 1)]

    def metadata(self, key: str) -> Any:
        """None if the file has no such key."""
        field = self._reader.get_field(key)
        return None if field is None else field.contents()

    def read(self, name: str) -> Tensor | MXFP4:
        """MXFP4, integers and float64 as they are, and any other type as float32."""
        import gguf

        data, kind = self._tensors[name].data, self._tensors[name].tensor_type
        if kind == gguf.GGMLQuantizationType.MXFP4:
            return _from_blocks(torch.tensor(data, device="cpu"))
        if data.dtype != numpy.uint8:
            tensor = torch.from_numpy(numpy.array(data, data.dtype.newbyteorder("=")))
            return tensor.float() if tensor.dtype == torch.float16 else tensor
        if self._reader.byte_order == "S":
            # gguf's converter swaps the numbers inside such bytes and its writer does not.
            raise ValueError(f"{kind.name} is read only from a little-endian file")
        try:
            return torch.tensor(gguf.dequantize(data, kind), device="cpu")
        except NotImplementedError as error:
            raise ValueError(error) from error


def _from_blocks(rows: Tensor) -> MXFP4:
    """A block is its scale, then 16 bytes in which byte j holds elements j and j + 16."""
    blocks = rows.unflatten(-1, (-1, 17))
    even, odd = blocks[..., 1::2], blocks[..., 2::2]
    codes = torch.cat([(even & 0x0F) | (odd << 4), (even >> 4) | (odd & 0xF0)], -1)
    return MXFP4(codes.flatten(-2), blocks[..., 0].contiguous())

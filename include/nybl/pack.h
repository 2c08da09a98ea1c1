#pragma once

#include <cstddef>

#include "nybl/export.h"
#include "nybl/tensor.h"

namespace nybl {

/// The bytes that `pack` needs for `w`, of [N, K] or [E, N, K], or that packed weights take. They
/// are E runs of equal length, one for each expert, which may be moved one at a time.
NYBL_API std::size_t packed_size(const Operand& w);

/// Writes `w` to `storage` in its device's fastest layout. The result is a view of `storage`.
NYBL_API Packed pack(const Operand& w, Buffer storage, Stream stream = nullptr);

/// Gives back the bytes that were packed. Preshuffled weights come back in plain order.
NYBL_API void unpack(const Packed& packed, const MutableTensor& out, Stream stream = nullptr);
NYBL_API void unpack(const Packed& packed, const MutableMXFP4& out, Stream stream = nullptr);
NYBL_API void unpack(const Packed& packed, const MutableScaled& out, Stream stream = nullptr);

}  // namespace nybl

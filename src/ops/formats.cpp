// The operations that change how a matrix is stored.
#include "core/describe.h"
#include "nybl/pack.h"
#include "nybl/quantize.h"

namespace nybl {
namespace {

using core::Arguments;
using core::Purpose;

std::size_t storage_size(const Arguments& check, const core::Matrix& w) {
  const core::Backend& backend = check.backend();
  return w.is_empty() ? 0 : backend.packed_size(w);
}

/// Even an empty matrix has a global scale.
bool has_elements(const core::Matrix& in, const core::Destination& out) {
  return !in.is_empty() || (in.groups > 0 && out.global_scales.data != nullptr);
}

template <class Output>
void unpack_into(const Packed& packed, const Output& out, Stream stream) {
  Arguments check("unpack", Purpose::call);
  const auto [in, destination] = core::describe_unpack(check, packed, out);
  const core::Call call = check.finish({stream});
  if (!in.is_empty()) return check.backend().unpack(in, destination, call);
  // Empty weights pack to no bytes, so their global scale is made anew.
  if (has_elements(in, destination)) check.backend().quantize(in, destination, {}, call);
}

void decode(const Operand& q, const MutableTensor& out, Stream stream) {
  Arguments check("dequantize", Purpose::call);
  const auto [in, destination] = core::describe_dequantize(check, q, out);
  const core::Call call = check.finish({stream});
  if (!in.is_empty()) check.backend().dequantize(in, destination, call);
}

}  // namespace

void quantize(const Tensor& x, const MutableMXFP4& out, Rounding rounding, Stream stream) {
  Arguments check("quantize", Purpose::call);
  const auto [in, destination] = core::describe_quantize(check, x, out, rounding);
  const core::Call call = check.finish({stream});
  if (!in.is_empty()) check.backend().quantize(in, destination, rounding, call);
}

void quantize(const Tensor& x, const MutableScaled& out, Stream stream) {
  Arguments check("quantize", Purpose::call);
  const auto [in, destination] = core::describe_quantize(check, x, out);
  const core::Call call = check.finish({stream});
  if (has_elements(in, destination)) check.backend().quantize(in, destination, {}, call);
}

void dequantize(const MXFP4& q, const MutableTensor& out, Stream stream) { decode(q, out, stream); }

void dequantize(const Scaled& q, const MutableTensor& out, Stream stream) {
  decode(core::as_operand(q), out, stream);
}

std::size_t packed_size(const Operand& w) {
  Arguments check("pack", Purpose::query);
  return storage_size(check, core::describe_pack(check, w));
}

Packed pack(const Operand& w, Buffer storage, Stream stream) {
  Arguments check("pack", Purpose::call);
  const core::Matrix in = core::describe_pack(check, w);
  check.buffer("storage", storage, storage_size(check, in));
  const core::Call call = check.finish({stream});
  if (!in.is_empty()) check.backend().pack(in, storage.data, call);

  const int rank = core::rank_of(w);
  return {storage.data,
          core::row_of(in.format).dtype,
          check.device(),
          rank,
          rank == 3 ? Dims{in.groups, in.rows, in.cols} : Dims{in.rows, in.cols},
          in.scaling};
}

void unpack(const Packed& packed, const MutableTensor& out, Stream stream) {
  unpack_into(packed, out, stream);
}

void unpack(const Packed& packed, const MutableMXFP4& out, Stream stream) {
  unpack_into(packed, out, stream);
}

void unpack(const Packed& packed, const MutableScaled& out, Stream stream) {
  unpack_into(packed, out, stream);
}

}  // namespace nybl

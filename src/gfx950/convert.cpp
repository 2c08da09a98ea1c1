#include "gfx950/convert.h"

#include <algorithm>
#include <bit>

#include "formats/mxfp4.h"
#include "gfx950/launch.h"

namespace nybl::gfx950 {
namespace {

using core::ceil_div;
using std::int32_t;
using std::int64_t;

constexpr int64_t kMaxWorkgroups = 1024;  // Enough to fill the device; they loop.

int32_t workgroups_for(int64_t rows, int64_t cols) {
  return std::min(ceil_div(rows, kPatchRows) * ceil_div(cols, kPatchCols), kMaxWorkgroups);
}

/// Each of `floats` and `q` is a `core::Matrix` or a `core::Destination`.
template <class Floats, class Quantized>
void convert(const char* kernel, const Floats& floats, const Layout& float_layout,
             const Quantized& q, const Placement& placement, int64_t groups, std::uint32_t carry,
             const core::Call& call) {
  const int32_t workgroups = workgroups_for(placement.rows, ceil_div(placement.k, kWordElements));
  ConvertArguments arguments{
      .floats = float_layout,
      .codes = placement.values,
      .scales = placement.scales,
      .float_group_stride = floats.values.group_stride * core::byte_size(floats.values.dtype),
      .code_group_stride = q.values.group_stride,
      .scale_group_stride = q.scales.group_stride,
      .type = float_type(floats.values.dtype),
      .carry = carry,
      .groups = static_cast<int32_t>(groups),
      .rows = static_cast<int32_t>(placement.rows),
      .k = static_cast<int32_t>(placement.k),
      .workgroups = workgroups,
      .groups_at_once = static_cast<int32_t>(std::min(groups, kMaxWorkgroups / workgroups))};
  launch(CodeObject::convert, kernel, {workgroups, arguments.groups_at_once}, &arguments, call);
}

}  // namespace

void quantize(const core::Matrix& x, const core::Destination& out, Rounding rounding,
              const core::Call& call) {
  convert("nybl_quantize", x, placement_of(x).values, out,
          placement_of(out, {core::Format::mxfp4, x.rows, x.cols}), x.groups,
          core::carry_of(rounding), call);
}

void dequantize(const core::Matrix& q, const core::MutableArray& out, const core::Call& call) {
  const core::Destination floats{out};
  const Extent extent{core::format_of(out.dtype), q.rows, q.cols};
  convert("nybl_dequantize", floats, placement_of(floats, extent).values, q, placement_of(q),
          q.groups, 0, call);
}

void Relayouts::add_values(const Placement& from, const Placement& to) {
  const int item_bytes = from.is_float() ? 2 : 1;
  const unsigned block_items = kBlockBytes / item_bytes;
  const int64_t cols = core::row_of(from.format).stored_cols(from.k);
  add({from.values, to.values, item_bytes, std::countr_zero(block_items),
       static_cast<int32_t>(from.rows), static_cast<std::uint32_t>(cols),
       static_cast<std::uint32_t>(to.whole_blocks ? core::round_up(cols, block_items) : cols)});
}

void Relayouts::add_scales(const Placement& from, const Placement& to) {
  const auto blocks = static_cast<std::uint32_t>(ceil_div(from.k, kBlockElements));
  add({from.scales, to.scales, 1, 0, static_cast<int32_t>(from.rows), blocks, blocks});
}

void Relayouts::add(const Relayout& job) {
  if (job.cols == 0) return;
  arguments_.jobs[jobs_++] = job;
  arguments_.workgroups =
      std::max(arguments_.workgroups, workgroups_for(job.rows, job.padded_cols));
}

void Relayouts::launch(const core::Call& call) {
  if (jobs_ == 0) return;
  gfx950::launch(CodeObject::relayout, "nybl_relayout", {arguments_.workgroups, jobs_}, &arguments_,
                 call, {.kernel = "relayout"});
}

void copy(const Placement& from, const Placement& to, const core::Call& call) {
  Relayouts relayouts;
  relayouts.add_values(from, to);
  relayouts.add_scales(from, to);
  relayouts.launch(call);
}

}  // namespace nybl::gfx950

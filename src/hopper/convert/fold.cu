// Operands for the 8-bit tensor cores.
//
// A row's factor is 2^-6 of its largest scale, its top. What is left of a block's scale is then
// folded into its codes: an E4M3 holds them exactly while that scale is at most 14 binades below
// the top. An INT8 holds a quarter of the same number while it is at most 3 below.
#include "hopper/convert/convert.h"
#include "hopper/convert/fold.cuh"

namespace nybl::hopper {
namespace {

struct FoldParams {
  Sweep sweep;
  core::Matrix q;
  Spans spans;
  Folded out;
  GroupsInUse groups;
  RowList rows;
  TierGate gate;
  TierGate int8;
};

__global__ void __launch_bounds__(kSweepThreads) fold_kernel(const FoldParams params) {
  ptx::begin_small_kernel(params);
  if (!params.gate.is_open()) return;
  const bool is_int8 = params.int8.is_open();
  params.sweep.for_each([&](BlockIndex at) {
    const std::int64_t row = at.group * params.q.rows + at.row;
    at.row = params.rows.at(at.row);
    if (at.row < 0 || !params.groups.contains(at.group)) return;
    const float factor = params.spans.factors[at.group * params.spans.factor_stride + at.row];
    const int scale = load_scale(params.q, at);
    const Codes codes = load_codes(params.q, at);
    const uint2 table = magnitudes(is_int8, (__float_as_int(factor) >> 23) + kHeadroom - scale);
    const auto four = [&](int i) {
      return fold_four(is_int8, table, codes.words[i / 2] >> i % 2 * 16);
    };
    auto* target = reinterpret_cast<uint4*>(params.out.values + row * params.out.row_bytes +
                                            at.block * core::kBlockElements);
    target[0] = {four(0), four(1), four(2), four(3)};
    target[1] = {four(4), four(5), four(6), four(7)};
    if (at.block == 0) params.out.factors[row] = factor;
  });
}

}  // namespace

void fold(const core::Matrix& q, const Spans& spans, const Folded& out, GroupsInUse groups,
          RowList rows, TierGate gate, TierGate int8, const Launcher& launcher) {
  const Sweep sweep = sweep_blocks(q);
  launcher.launch_tasks({"fold", true}, fold_kernel, sweep.tasks, kSweepThreads,
                        {sweep, q, spans, out, groups, rows, gate, int8});
}

}  // namespace nybl::hopper

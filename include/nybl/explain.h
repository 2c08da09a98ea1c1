// What a call would launch. Nothing runs, and no pointer is followed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "nybl/export.h"
#include "nybl/feed_forward.h"
#include "nybl/gemm.h"
#include "nybl/options.h"

namespace nybl {

/// One kernel of a call. Names other than "gemm" and those of the tiers may change between
/// releases.
struct Step {
  /// "gemm" for every product. An expert layer adds "sort", "combine", and perhaps "count" and
  /// "gather"; on Hopper a small one is "fused_layer" and "combine". Others prepare operands.
  std::string kernel{};
  /// The type that a "gemm" multiplies in: "f32", "bf16", "f16", "fp8", "int8" or "fp4".
  std::string tier{};
  /// Where a "gemm" adds its splits of K, or "". Hopper has "cluster" (shared memory), and "tagged"
  /// and "flagged" (the workspace). Others have "workspace", and gfx950 also "lds".
  std::string reduction{};
  /// Of a "gemm". `split_k` is the most splits that a tile may get.
  Config config{};
  std::int64_t blocks = 0;  ///< Thread blocks, or the CPU's threads.
  /// Whether the data decide on the device if this step does anything: one tier of a product runs.
  bool is_conditional = false;
  /// In Hopper's expert layers: whether a block takes each tile when it is ready for one,
  bool claims_tiles = false;
  /// and whether this product starts on some experts while the one before still runs.
  bool has_head_start = false;

  bool operator==(const Step&) const = default;
};

/// Plans follow the SMs that `stream` has. Where there is no such device, an H100 is assumed.
NYBL_API std::vector<Step> explain(const GemmArgs& args, const Options& options = {},
                                   Stream stream = nullptr);
NYBL_API std::vector<Step> explain(const GroupedGemmArgs& args, const Options& options = {},
                                   Stream stream = nullptr);
NYBL_API std::vector<Step> explain(const GemmListArgs& args, const Options& options = {},
                                   Stream stream = nullptr);
NYBL_API std::vector<Step> explain(const SwigluArgs& args, const Options& options = {},
                                   Stream stream = nullptr);
NYBL_API std::vector<Step> explain(const MoeArgs& args, const Options& options = {},
                                   Stream stream = nullptr);

}  // namespace nybl

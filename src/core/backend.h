#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "core/problem.h"
#include "nybl/explain.h"
#include "nybl/info.h"
#include "nybl/quantize.h"

namespace nybl::core {

/// A call's device, stream and workspace. The workspace is as large as the back end asked for.
struct Call {
  Device device{};
  Stream stream = nullptr;
  Buffer workspace{};
  /// Set by `explain`: the back end then adds the steps that it would run, and touches no memory.
  /// There may be no device. `gemm`, `gemm_list`, `dispatch` and `combine` must honour this.
  std::vector<Step>* dry_run = nullptr;

  Call with(Buffer scratch) const { return {device, stream, scratch, dry_run}; }
};

/// What a kind of device can do. `ops` has checked the arguments and has dealt with empty outputs.
/// Methods are called from many threads at once. What a back end does not override is an error.
/// Sizes, configs and choices depend on shapes, types, storage and options, and need no device.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual BackendInfo info() const = 0;
  /// Throws unless this back end can run on `device`.
  virtual void check_device(Device device) const = 0;
  /// Waits for the stream and copies device memory. Only `NYBL_CHECK` does this.
  virtual void read(const void* source, void* host, std::size_t bytes, const Call& call) const;

  /// `rounding` is for MXFP4. `x` may be empty where `out` has global scales.
  virtual void quantize(const Matrix& x, const Destination& out, Rounding rounding,
                        const Call& call) const;
  virtual void dequantize(const Matrix& q, const MutableArray& out, const Call& call) const;

  /// Each group takes an equal run of the bytes, a multiple of 16.
  virtual std::size_t packed_size(const Matrix& w) const;
  virtual void pack(const Matrix& w, void* storage, const Call& call) const;
  virtual void unpack(const Matrix& packed, const Destination& out, const Call& call) const;

  /// Every config that a caller may ask for. A field that means nothing here is left empty.
  virtual std::vector<Config> configs(const GemmProblem& problem) const;
  /// Whether `wanted` agrees with one of those. Every tuned call asks, so it should be quick.
  virtual bool offers(const GemmProblem& problem, const Config& wanted) const;
  virtual std::size_t workspace_size(const GemmProblem& problem) const;
  virtual void gemm(const GemmProblem& problem, const Call& call) const;

  virtual std::vector<Config> configs(const ListProblems& list) const;
  virtual std::size_t workspace_size(const ListProblems& list) const;
  virtual void gemm_list(const ListProblems& list, const Call& call) const;

  /// By default two calls of `gemm`; see layers.h.
  virtual std::size_t workspace_size(const BlockProblem& problem) const;
  virtual void feed_forward(const BlockProblem& problem, const Call& call) const;

  /// By default `dispatch`, `feed_forward` and `combine`.
  virtual std::size_t workspace_size(const MoeProblem& problem) const;
  virtual void moe(const MoeProblem& problem, const Call& call) const;
  virtual void dispatch(const DispatchProblem& problem, const Call& call) const;
  virtual void combine(const CombineProblem& problem, const Call& call) const;

  virtual void route(const RouteProblem& problem, const Call& call) const;
};

// Each is defined by its back end, where the build has it (NYBL_HAS_HOPPER, NYBL_HAS_GFX950).
const Backend& cpu_backend();
const Backend& hopper_backend();
const Backend& gfx950_backend();

/// Whether every field that `wanted` sets has that value in `offered`.
inline bool agrees(const Config& wanted, const Config& offered) {
  const auto same = [](const auto& want, const auto& offer) { return !want || want == offer; };
  return same(wanted.tile_m, offered.tile_m) && same(wanted.tile_n, offered.tile_n) &&
         same(wanted.tile_k, offered.tile_k) && same(wanted.split_k, offered.split_k) &&
         same(wanted.cluster, offered.cluster) &&
         same(wanted.tensormap_update, offered.tensormap_update);
}

inline bool is_offered(const Config& wanted, const std::vector<Config>& offered) {
  return std::ranges::any_of(offered, [&](const Config& config) { return agrees(wanted, config); });
}

}  // namespace nybl::core

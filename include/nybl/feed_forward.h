// SwiGLU blocks and mixture-of-experts layers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "nybl/export.h"
#include "nybl/options.h"
#include "nybl/tensor.h"

namespace nybl {

/// h = g·sigmoid(alpha·g)·(u + up_offset), with g = min(gate, limit) and u = clamp(up, ±limit).
struct Activation {
  float alpha = 1;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
};

/// The three matrices share one type. For `moe`, every shape has a leading E.
struct FeedForward {
  Operand gate;                       ///< [H, D]
  Operand up;                         ///< [H, D]
  Operand down;                       ///< [D, H]
  std::optional<Tensor> gate_bias{};  ///< [H]
  std::optional<Tensor> up_bias{};    ///< [H]
  std::optional<Tensor> down_bias{};  ///< [D]
  Activation activation{};
};

struct SwigluArgs {
  Tensor x;  ///< [M, D]
  FeedForward ffn;
  MutableTensor out;  ///< [M, D]
};

NYBL_API void swiglu(const SwigluArgs& args, const Context& context, const Options& options = {});
NYBL_API std::size_t workspace_size(const SwigluArgs& args, const Options& options = {});
NYBL_API std::vector<Config> configs(const SwigluArgs& args);

/// out[t] = Σ weights[t, j] · ffn[ids[t, j]](x[t]). An id outside [0, E) is skipped.
struct MoeArgs {
  Tensor x;  ///< [T, D]
  FeedForward ffn;
  Tensor ids;         ///< i32 or i64 [T, top_k]
  Tensor weights;     ///< Any float [T, top_k]
  MutableTensor out;  ///< [T, D]
};

NYBL_API void moe(const MoeArgs& args, const Context& context, const Options& options = {});
NYBL_API std::size_t workspace_size(const MoeArgs& args, const Options& options = {});
NYBL_API std::vector<Config> configs(const MoeArgs& args);

enum class Scoring : std::uint8_t { softmax, sigmoid, sqrt_softplus };

struct Routing {
  Scoring scoring = Scoring::softmax;
  bool normalize = true;  ///< The chosen weights sum to 1, before `scale`.
  float scale = 1;
  /// Experts form `groups` equal runs, ranked by the sum of their two best biased scores, and only
  /// the `top_groups` best runs are chosen from.
  int groups = 1;
  int top_groups = 1;
};

/// Best first, ties to the lower id. A row with NaN gets id −1 and weight 0.
struct RouteArgs {
  Tensor logits;                 ///< Any float [T, E]
  MutableTensor ids;             ///< i32 [T, top_k]
  MutableTensor weights;         ///< f32 [T, top_k]
  std::optional<Tensor> bias{};  ///< [E]; shifts the choice only.
  Routing routing{};
};

NYBL_API void route(const RouteArgs& args, Stream stream = nullptr);

}  // namespace nybl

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

enum class ActivationKind : std::uint8_t {
  silu,        ///< f(g) = g·sigmoid(alpha·g)
  gelu,        ///< f(g) = g·Φ(g), with the normal distribution's Φ
  gelu_tanh,   ///< f(g) = g/2·(1 + tanh(√(2/π)·(g + 0.044715·g³)))
  relu2,       ///< f(g) = max(g, 0)²
  situ,        ///< f(g) = gate_cap·tanh(g/gate_cap)·sigmoid(g); u becomes up_cap·tanh(u/up_cap)
  swiglustep,  ///< As `silu`, but `limit` clamps f(g) and not g
};

/// h = f(g)·(u + up_offset), with g = min(gate, limit) and u = clamp(up, ±limit). Without a gate,
/// `up` takes its place and h = f(g). A NaN passes through every clamp.
struct Activation {
  float alpha = 1;                                       ///< For `silu` and `swiglustep` only.
  float limit = std::numeric_limits<float>::infinity();  ///< Above 0.
  float up_offset = 0;                                   ///< Needs a gate.
  ActivationKind kind = ActivationKind::silu;
  float gate_cap = 4;
  float up_cap = 25;
};

/// The matrices share one type, and gate and up one `Scaling`. For `moe`, every shape has a
/// leading E.
struct FeedForward {
  std::optional<Operand> gate;        ///< [H, D]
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
  MutableTensor out;  ///< [T, D]; it may be the very same view as `x`.
  /// i32 [all experts]: each id's index in `ffn`, or −1. An id outside it is skipped.
  std::optional<Tensor> expert_map{};
  bool weigh_input = false;  ///< Whether the weights multiply x, and not the experts' results.
  /// Makes `x` the `values` of `FP8` activations, which are rounded to BF16 first.
  std::optional<Tensor> x_scales{};
};

NYBL_API void moe(const MoeArgs& args, const Context& context, const Options& options = {});
NYBL_API std::size_t workspace_size(const MoeArgs& args, const Options& options = {});
NYBL_API std::vector<Config> configs(const MoeArgs& args);

enum class Scoring : std::uint8_t { softmax, sigmoid, sqrt_softplus };

/// What ranks a group of experts: the sum of its two best biased scores, or the best alone.
enum class GroupScore : std::uint8_t { top2, max };

struct Routing {
  Scoring scoring = Scoring::softmax;
  bool normalize = true;  ///< Divides the chosen scores by their sum plus 1e-20, before `scale`.
  float scale = 1;
  /// Experts form `groups` equal runs, and only the `top_groups` best runs are chosen from.
  int groups = 1;
  int top_groups = 1;
  GroupScore group_score = GroupScore::top2;
};

/// Best first, ties to the lower id. A row in which a biased score is NaN (after a NaN logit, or
/// under softmax +Inf or only −Inf) gets the ids 0 to top_k − 1 and NaN weights.
struct RouteArgs {
  Tensor logits;                 ///< Any float [T, E]
  MutableTensor ids;             ///< i32 [T, top_k]
  MutableTensor weights;         ///< f32 [T, top_k]
  std::optional<Tensor> bias{};  ///< [E]; shifts the choice only.
  Routing routing{};
};

NYBL_API void route(const RouteArgs& args, Stream stream = nullptr);

}  // namespace nybl

#pragma once

#include <cstdint>
#include <optional>

#include "tests/support/case.h"
#include "tests/support/test_matrix.h"

namespace nybl::test {

inline constexpr Activation kGptOss{.alpha = 1.702F, .limit = 7, .up_offset = 1};

/// One of each kind. Limits and caps are low enough for values of about 1 to feel them.
inline const std::vector<Activation> kEveryActivation{
    {.alpha = 1.702F, .limit = 1.5, .up_offset = 1},
    {.kind = ActivationKind::gelu},
    {.kind = ActivationKind::gelu_tanh},
    {.kind = ActivationKind::relu2},
    {.kind = ActivationKind::situ, .gate_cap = 1.5, .up_cap = 2},
    {.limit = 1, .kind = ActivationKind::swiglustep}};

/// How gate and up, and their biases, share one tensor.
enum class Fusion : std::uint8_t { none, halves, alternate_rows };

struct FeedForwardSpec {
  std::int64_t m = 0;
  std::int64_t d = 0;
  std::int64_t h = 0;
  MatrixSpec x{};
  MatrixSpec w{};                         ///< Its scales are ignored: they follow from D and H.
  std::optional<std::int64_t> experts{};  ///< Makes it a `moe`.
  std::int64_t top_k = 2;
  std::optional<MatrixSpec> up{};  ///< Where it differs from `w`.
  std::optional<DType> out{};      ///< Where it differs from x's.
  Layout out_layout{};
  std::optional<DType> bias{};
  Layout small_layout{};  ///< Of the biases, ids, weights and expert map.
  Fusion fusion = Fusion::none;
  Activation activation{};
  bool gated = true;  ///< If not, `fusion` must be none, and `up_offset` is ignored.
  DType ids = DType::i32;
  DType weights = DType::f32;
  std::optional<std::int64_t> all_experts{};  ///< The length of an `expert_map`.
  bool weigh_input = false;
  /// The reference takes every so many rows, where all of them would take too long.
  std::int64_t row_step = 1;
};

FeedForwardSpec random_feed_forward(Random& random, DType x, const Format& w);

/// `swiglu` or `moe`, with weights scaled so that every layer's values are about 1.
class FeedForwardCase : public Case {
 public:
  FeedForwardCase(Device device, const FeedForwardSpec& spec);

  SwigluArgs args() const;
  MoeArgs moe_args() const;
  /// Of every `row_step`th row.
  Table reference() const;
  /// As `passes`, for a `moe` that reads x from `out`.
  testing::AssertionResult passes_in_place();
  /// After `passes`: runs a `moe` again on its first `count` tokens alone.
  testing::AssertionResult passes_on_first(std::int64_t count);

  std::string describe() const override;
  std::vector<Config> configs() const override;
  std::size_t workspace_size(const Options& options) const override;
  std::vector<Step> explain(const Options& options) const override;
  void launch(const Context& context, const Options& options) const override;
  void redraw(Random& random) override;

  TestMatrix x;
  TestMatrix gate;  ///< Holds `up` too where they are fused, as `gate_bias` holds `up_bias`.
  TestMatrix up;
  TestMatrix down;
  TestTensor gate_bias;
  TestTensor up_bias;
  TestTensor down_bias;
  TestTensor ids;  ///< Drawn with repeats, and now and then one too low or too high.
  TestTensor weights;
  TestTensor expert_map;  ///< Drawn from −2 to E.
  TestTensor out;

 private:
  void upload_inputs() override;
  bool inputs_unchanged() const override;
  std::vector<TestTensor> outputs() const override { return {out}; }
  std::vector<Expected> expect(Precision precision) const override;

  FeedForward ffn(bool on_host) const;
  double row_limit(Precision precision) const;

  FeedForwardSpec spec_;
};

}  // namespace nybl::test

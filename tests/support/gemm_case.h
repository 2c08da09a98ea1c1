#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tests/support/case.h"
#include "tests/support/test_matrix.h"

namespace nybl::test {

struct GemmSpec {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  MatrixSpec x{};
  MatrixSpec w{};
  std::optional<std::vector<int>> ends{};  ///< Makes it a `grouped_gemm`.
  DType out = DType::f32;
  Layout out_layout{};
  std::optional<DType> bias{};
  Layout small_layout{};  ///< Of the bias and the ends.
  Data data = Data::normal;
  /// Whether the data stays as drawn. The limits on a row's error hold for random data only.
  bool random = true;
  /// The reference takes every so many rows, where all of them would take too long.
  std::int64_t row_step = 1;
};

GemmSpec random_gemm(Random& random, const Format& x, const Format& w, std::int64_t largest);

/// The ends of `groups` uneven groups, some empty, that hold at most `rows` rows.
std::vector<int> random_ends(Random& random, std::int64_t groups, std::int64_t rows);

/// `gemm` or `grouped_gemm`.
class GemmCase : public Case {
 public:
  GemmCase(Device device, const GemmSpec& spec);

  /// On the host.
  void set_ends(const std::vector<int>& values) const;
  GemmArgs args() const;
  GroupedGemmArgs grouped_args() const;

  std::string describe() const override;
  std::vector<Config> configs() const override;
  std::size_t workspace_size(const Options& options) const override;
  std::vector<Step> explain(const Options& options) const override;
  void launch(const Context& context, const Options& options) const override;
  void redraw(Random& random) override;

  TestMatrix x;
  TestMatrix w;
  TestTensor bias;
  TestTensor ends;
  TestTensor out;

 private:
  void upload_inputs() override;
  bool inputs_unchanged() const override;
  std::vector<TestTensor> outputs() const override { return {out}; }
  std::vector<Expected> expect(Precision precision) const override;

  bool is_exact(Precision precision) const;
  Table multiply(const Operand& all_rows, const Operand& right,
                 const std::optional<Tensor>& addend) const;

  GemmSpec spec_;
};

}  // namespace nybl::test

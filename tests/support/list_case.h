#pragma once

#include <cstdint>
#include <vector>

#include "tests/support/case.h"
#include "tests/support/test_matrix.h"

namespace nybl::test {

struct ProblemSpec {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  float alpha = 1;
  float beta = 0;
  Layout x{};
  Layout w{};
  Layout out{};
};

struct ListSpec {
  std::vector<ProblemSpec> problems{};
  DType in = DType::bf16;
  DType out = DType::f32;
  /// With integers, and whole numbers for alpha and beta, the result must be exact.
  Data data = Data::integers;
  bool list_on_device = false;
};

class ListCase : public Case {
 public:
  ListCase(Device device, const ListSpec& spec);

  std::string describe() const override;
  std::vector<Config> configs() const override;
  std::size_t workspace_size(const Options& options) const override;
  std::vector<Step> explain(const Options& options) const override;
  void launch(const Context& context, const Options& options) const override;
  void redraw(Random& random) override;
  void reset_outputs() const override;

 private:
  struct Operands {
    TestMatrix x;
    TestMatrix w;
    TestTensor out;
    Table initial;
  };

  void upload_inputs() override;
  bool inputs_unchanged() const override;
  std::vector<TestTensor> outputs() const override;
  std::vector<Expected> expect(Precision precision) const override;

  ListSpec spec_;
  std::vector<Operands> operands_;
  std::vector<ListProblem> problems_;
  GuardedMemory entries_;
  DeviceGemmListArgs device_args_;
};

}  // namespace nybl::test

#include "tests/support/case.h"

#include <utility>

namespace nybl::test {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

void Case::upload() {
  upload_inputs();
  uploaded_ = true;
  inputs_checked_ = false;
  expected_for_.reset();
}

void Case::reset_outputs() const {
  for (const TestTensor& output : outputs()) output.poison();
}

Bytes Case::result() const {
  Bytes all;
  for (const TestTensor& output : outputs()) {
    output.download();
    const Bytes bytes = output.bytes();
    all.insert(all.end(), bytes.begin(), bytes.end());
  }
  return all;
}

AssertionResult Case::outputs_match(const std::vector<Expected>& expected) const {
  const std::vector<TestTensor> all = outputs();
  for (std::size_t index = 0; index < all.size(); ++index) {
    const Tensor output = all[index].host();
    all[index].download();
    AssertionResult result = matches(output, expected[index]);
    if (result && !all[index].surroundings_intact()) {
      result = AssertionFailure() << "the values are right, but bytes outside them were written";
    }
    if (result) continue;
    return result << "\n  in output " << index << " of shape [" << output.shape[0] << ", "
                  << output.shape[1] << "]";
  }
  return AssertionSuccess();
}

AssertionResult Case::is_right(const Options& options) {
  if (expected_for_ != options.precision) expected_ = expect(options.precision);
  expected_for_ = options.precision;
  return outputs_match(expected_);
}

AssertionResult Case::run_and(const Check& check, const Options& options) {
  const auto failure = [&] {
    return AssertionFailure() << "\n"
                              << describe() << " " << to_string(options.config)
                              << (options.precision == Precision::fast ? " fast" : "")
                              << (options.batch_invariant ? " batch_invariant" : "") << "\n  ";
  };
  try {
    if (!uploaded_) upload();
    const Scratch scratch(device_, workspace_size(options));
    reset_outputs();
    launch(scratch.context(), options);
    scratch.stream.synchronize();
    if (const AssertionResult result = check(); !result) return failure() << result.message();
    if (!scratch.memory.bands_intact()) return failure() << "wrote outside the workspace";
    if (!std::exchange(inputs_checked_, true) && !inputs_unchanged()) {
      return failure() << "wrote in or near an input";
    }
  } catch (const Error& error) {
    threw_ = true;
    return failure() << "threw: " << error.what();
  }
  return AssertionSuccess();
}

AssertionResult Case::passes(const Options& options) {
  return run_and([&] { return is_right(options); }, options);
}

AssertionResult Case::gives(double value, const Options& options) {
  std::vector<Expected> expected;
  for (const TestTensor& output : outputs()) {
    expected.push_back({Table(output.host().shape[0], output.host().shape[1], value)});
  }
  return run_and([&] { return outputs_match(expected); }, options);
}

AssertionResult Case::passes_with_every_config(Options options) {
  if (!uploaded_) upload();
  std::vector<Config> all = configs();
  if (all.empty()) return AssertionFailure() << describe() << " has no configs";
  all.insert(all.begin(), Config{});

  // Which configs fail tells most about a fault, so all are tried, unless the device is in error.
  constexpr int kDetailed = 2;
  constexpr int kNamed = 24;
  int failures = 0;
  AssertionResult report = AssertionFailure();
  for (const Config& config : all) {
    options.config = config;
    const AssertionResult result = passes(options);
    if (result) continue;
    if (++failures <= kDetailed || threw_) {
      report << result.message();
    } else if (failures <= kNamed) {
      report << "\nalso " << to_string(config);
    }
    if (threw_) break;
  }
  if (failures == 0) return AssertionSuccess();
  return report << "\n" << failures << " of " << all.size() << " configs failed";
}

}  // namespace nybl::test

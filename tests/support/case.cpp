#include "tests/support/case.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace nybl::test {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

bool agrees(const Step& step, const Step& wanted) {
  const auto has = [](const auto& field, const auto& value) {
    return value == std::remove_cvref_t<decltype(value)>{} || field == value;
  };
  const Config& config = step.config;
  return has(step.kernel, wanted.kernel) && has(step.tier, wanted.tier) &&
         has(step.reduction, wanted.reduction) && has(step.blocks, wanted.blocks) &&
         has(step.is_conditional, wanted.is_conditional) &&
         has(step.claims_tiles, wanted.claims_tiles) &&
         has(step.has_head_start, wanted.has_head_start) &&
         has(config.tile_m, wanted.config.tile_m) && has(config.tile_n, wanted.config.tile_n) &&
         has(config.tile_k, wanted.config.tile_k) && has(config.split_k, wanted.config.split_k) &&
         has(config.cluster, wanted.config.cluster) &&
         has(config.tensormap_update, wanted.config.tensormap_update);
}

std::string list_of(const std::vector<Step>& steps) {
  std::string text;
  for (const Step& step : steps) {
    text += "\n  " + step.kernel + " tier=" + step.tier + " reduction=" + step.reduction + " " +
            to_string(step.config) + " blocks=" + std::to_string(step.blocks) +
            (step.is_conditional ? " conditional" : "") +
            (step.claims_tiles ? " claims tiles" : "") + (step.has_head_start ? " head start" : "");
  }
  return text;
}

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

const std::vector<Expected>& Case::expectation(Precision precision) {
  if (expected_for_ != precision) expected_ = expect(precision);
  expected_for_ = precision;
  return expected_;
}

AssertionResult Case::is_right(const Options& options) {
  return outputs_match(expectation(options.precision));
}

/// Poison is a NaN too, and would pass for one that was never written.
void Case::clear_where_nan(const std::vector<Expected>& expected) const {
  const auto is_nan = [](double value) { return std::isnan(value); };
  for (std::size_t index = 0; const TestTensor& output : outputs()) {
    const Expected& own = expected[index++];
    if (std::ranges::none_of(own.want.values, is_nan)) continue;
    output.download();
    for (std::int64_t row = 0; row < own.want.rows; ++row) {
      for (std::int64_t col = 0; col < own.want.cols; ++col) {
        if (is_nan(own.want.at(row, col))) output.set({row * own.row_step, col}, 0);
      }
    }
    output.upload();
  }
}

AssertionResult Case::gives(const std::vector<Expected>& expected, const Options& options) {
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
    clear_where_nan(expected);
    launch(scratch.context(), options);
    scratch.stream.synchronize();
    if (const AssertionResult result = outputs_match(expected); !result) {
      return failure() << result.message();
    }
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
  if (!uploaded_) upload();
  return gives(expectation(options.precision), options);
}

AssertionResult Case::gives(double value, const Options& options) {
  std::vector<Expected> expected;
  for (const TestTensor& output : outputs()) {
    expected.push_back({Table(output.host().shape[0], output.host().shape[1], value)});
  }
  return gives(expected, options);
}

AssertionResult Case::passes_with_every_config(const Options& options) {
  return passes_with_each([](const Config& config) { return config; }, options);
}

AssertionResult Case::passes_with_every_tile() {
  return passes_with_each([](const Config& c) { return Config{c.tile_m, c.tile_n, c.tile_k}; }, {});
}

AssertionResult Case::passes_with_every_split() {
  return passes_with_each([](const Config& c) { return Config{.split_k = c.split_k}; }, {});
}

AssertionResult Case::passes_with_each(Config (*part)(const Config&), Options options) {
  if (!uploaded_) upload();
  std::vector<Config> all(1);
  for (const Config& config : configs()) {
    if (std::ranges::count(all, part(config)) == 0) all.push_back(part(config));
  }
  if (all.size() == 1) return AssertionFailure() << describe() << " has no configs";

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

AssertionResult Case::launches(const Step& wanted, const Options& options) {
  if (!uploaded_) upload();
  const std::vector<Step> steps = explain(options);
  if (std::ranges::any_of(steps, [&](const Step& step) { return agrees(step, wanted); })) {
    return AssertionSuccess();
  }
  return AssertionFailure() << describe() << " has no step like" << list_of({wanted}) << "\nbut"
                            << list_of(steps);
}

}  // namespace nybl::test

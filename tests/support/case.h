// One call of an operation with all its data, which can be run and checked under many options.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "nybl/nybl.h"
#include "tests/support/compare.h"
#include "tests/support/test_tensor.h"

namespace nybl::test {

inline const Options kFast{.precision = Precision::fast};

/// Whether `step` has every field that `wanted` sets, in its Config too.
bool agrees(const Step& step, const Step& wanted);
std::string list_of(const std::vector<Step>& steps);

/// A stream, and exactly the bytes that were asked for, poisoned.
class Scratch {
 public:
  Scratch(Device device, std::size_t bytes, std::size_t offset = 0)
      : stream(device), memory(device, bytes, offset, kBufferAlignment) {}

  Context context() const { return {stream.get(), memory.buffer()}; }

  support::DeviceStream stream;
  GuardedMemory memory;
};

/// Inputs may be edited on the host until the first run, and later before a new `upload`.
class Case {
 public:
  explicit Case(Device device) : device_(device) {}
  virtual ~Case() = default;
  Case(const Case&) = delete;
  Case& operator=(const Case&) = delete;

  virtual std::string describe() const = 0;
  /// These four need `upload`.
  virtual std::vector<Config> configs() const = 0;
  virtual std::size_t workspace_size(const Options& options) const = 0;
  virtual std::vector<Step> explain(const Options& options) const = 0;
  virtual void launch(const Context& context, const Options& options) const = 0;
  /// Draws new values on the host for what may change between replays of a graph.
  virtual void redraw(Random& random) = 0;

  void upload();
  /// Poisons the outputs, except where the operation is meant to read them.
  virtual void reset_outputs() const;
  /// Downloads the outputs, and returns their bytes.
  Bytes result() const;

  /// Compares the outputs, as they now are on the device, with the reference.
  testing::AssertionResult is_right(const Options& options = {});
  /// Runs the call and compares it with the reference.
  testing::AssertionResult passes(const Options& options = {});
  /// The same, where every element must be `value`, or each output as `expected`.
  testing::AssertionResult gives(double value, const Options& options = {});
  testing::AssertionResult gives(const std::vector<Expected>& expected,
                                 const Options& options = {});
  testing::AssertionResult passes_with_every_config(const Options& options = {});
  /// These leave the rest of the Config to the library.
  testing::AssertionResult passes_with_every_tile();
  testing::AssertionResult passes_with_every_split();
  /// Whether the call has a step that `agrees` with `wanted`.
  testing::AssertionResult launches(const Step& wanted, const Options& options = {});

 protected:
  virtual void upload_inputs() = 0;
  virtual bool inputs_unchanged() const = 0;
  virtual std::vector<TestTensor> outputs() const = 0;
  /// One for each output.
  virtual std::vector<Expected> expect(Precision precision) const = 0;

 private:
  /// With no Config, and with what `part` keeps of each listed one.
  testing::AssertionResult passes_with_each(Config (*part)(const Config&), Options options);
  const std::vector<Expected>& expectation(Precision precision);
  void clear_where_nan(const std::vector<Expected>& expected) const;
  testing::AssertionResult outputs_match(const std::vector<Expected>& expected) const;

  Device device_;
  bool uploaded_ = false;
  bool inputs_checked_ = false;
  bool threw_ = false;
  std::optional<Precision> expected_for_;
  std::vector<Expected> expected_;
};

}  // namespace nybl::test

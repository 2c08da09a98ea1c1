#include "core/backend.h"

#include "core/text.h"
#include "gfx950/convert.h"
#include "gfx950/gemm.h"
#include "gfx950/launch.h"
#include "gfx950/layout.h"
#include "gfx950/plan.h"

namespace nybl::gfx950 {
namespace {

using core::concat;

void expect_mxfp4(const char* operation, const char* name, core::Format format) {
  if (format == core::Format::mxfp4) return;
  throw Error(concat(operation, ": ", name, ": expected MXFP4, the one type of weights that the ",
                     "gfx950 back end multiplies, got ", format));
}

bool takes_activations(core::Format format) {
  switch (format) {
    case core::Format::bf16:
    case core::Format::f16:
    case core::Format::mxfp4:
      return true;
    case core::Format::f32:
    case core::Format::fp8:
    case core::Format::nvfp4:
    case core::Format::int4:
      return false;
  }
  core::unknown_case();
}

void expect_supported(const core::GemmProblem& problem) {
  if (problem.grouped || problem.activation) {
    const char* operation = !problem.activation ? "grouped_gemm"
                            : problem.grouped   ? "moe"
                                                : "swiglu";
    throw Error(concat(operation, ": the gfx950 back end has no ", operation));
  }
  if (!takes_activations(problem.x.format)) {
    throw Error(concat("gemm: x: expected MXFP4, bf16 or f16 on the gfx950 back end, got ",
                       core::row_of(problem.x.format).dtype));
  }
  expect_mxfp4("gemm", "w", problem.w.format);
}

class Gfx950Backend final : public core::Backend {
 public:
  BackendInfo info() const override {
    BackendInfo result{"gfx950", DeviceType::rocm, true, {}, {}};
    std::vector<std::string> found;
    try {
      for (int index = 0, count = device_count(); index < count; ++index) {
        const bool usable = is_gfx950(index);
        if (usable) result.devices.push_back({DeviceType::rocm, index});
        found.push_back(device_name(index) + (usable ? "" : " (not a gfx950)"));
      }
      if (found.empty()) found.emplace_back("no AMD GPU was found");
    } catch (const Error& error) {
      found.emplace_back(error.what());
    }
    result.description = core::join(found, ", ") + "; emulator-verified, never run on AMD hardware";
    return result;
  }

  void check_device(Device device) const override {
    const int count = device_count();
    if (device.index < 0 || device.index >= count) {
      throw Error(concat("there is no ", device, ": HIP found ", count, " AMD GPUs"));
    }
    if (!is_gfx950(device.index)) {
      throw Error(concat(device, " (", device_name(device.index), ") is not a gfx950"));
    }
  }

  void quantize(const core::Matrix& x, const core::Destination& out, Rounding rounding,
                const core::Call& call) const override {
    expect_mxfp4("quantize", "out", out.format);
    gfx950::quantize(x, out, rounding, call);
  }

  void dequantize(const core::Matrix& q, const core::MutableArray& out,
                  const core::Call& call) const override {
    expect_mxfp4("dequantize", "q", q.format);
    gfx950::dequantize(q, out, call);
  }

  std::size_t packed_size(const core::Matrix& w) const override {
    expect_mxfp4("pack", "w", w.format);
    if (w.groups != 1) {
      throw Error(concat("pack: w: expected one matrix, as the gfx950 back end has no ",
                         "grouped_gemm, got ", w.groups));
    }
    return packed_bytes(extent_of(w));
  }

  void pack(const core::Matrix& w, void* storage, const core::Call& call) const override {
    copy(placement_of(w), packed_at(storage, extent_of(w)), call);
  }

  void unpack(const core::Matrix& packed, const core::Destination& out,
              const core::Call& call) const override {
    copy(placement_of(packed), placement_of(out, extent_of(packed)), call);
  }

  std::vector<Config> configs(const core::GemmProblem& problem) const override {
    expect_supported(problem);
    return gfx950::configs(problem);
  }

  std::size_t workspace_size(const core::GemmProblem& problem) const override {
    expect_supported(problem);
    return gfx950::workspace_size(problem);
  }

  void gemm(const core::GemmProblem& problem, const core::Call& call) const override {
    expect_supported(problem);
    gfx950::gemm(problem, call);
  }
};

}  // namespace
}  // namespace nybl::gfx950

const nybl::core::Backend& nybl::core::gfx950_backend() {
  static const gfx950::Gfx950Backend backend;
  return backend;
}

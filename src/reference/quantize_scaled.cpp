// Quantising to FP8, NVFP4 and INT4. Their rules round each quotient to FP32.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/describe.h"
#include "nybl/reference.h"
#include "reference/elements.h"

namespace nybl::reference {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

double fp32(double value) { return static_cast<float>(value); }

/// Of the `count` magnitudes, which rise with their codes. Ties go to the even code.
template <class Magnitude>
int nearest_code(double value, int count, Magnitude magnitude) {
  const auto is_passed = [&](int code) {
    const double midpoint = (magnitude(code) + magnitude(code + 1)) / 2;
    return std::abs(value) > midpoint || (std::abs(value) == midpoint && code % 2 == 1);
  };
  int code = 0;
  for (int step = 64; step > 0; step /= 2) {
    if (code + step < count && is_passed(code + step - 1)) code += step;
  }
  return code;
}

int to_e4m3(double value) {
  return nearest_code(value, 127, from_e4m3) + (std::signbit(value) ? 128 : 0);
}

int to_e2m1(double value) {
  return nearest_code(value, 8, [](int code) { return kCodeValues[code]; }) +
         (std::signbit(value) ? 8 : 0);
}

/// The elements of `x` that share a scale.
class Patch {
 public:
  Patch(const Tensor& x, Block block, const Dims& index)
      : x_(x),
        first_{index[0], index[1] * block.rows, index[2] * block.cols},
        end_{0, std::min(first_[1] + block.rows, extents(x)[1]),
             std::min(first_[2] + block.cols, extents(x)[2])} {
    for_each([&](const Dims&, double value) {
      is_finite &= std::isfinite(value);
      if (!std::isfinite(value)) return;
      low = std::min(low, value);
      high = std::max(high, value);
    });
  }

  double largest() const { return std::max(high, -low); }

  template <class Visit>
  void for_each(Visit visit) const {
    for (Dims at = first_; at[1] < end_[1]; ++at[1]) {
      for (at[2] = first_[2]; at[2] < end_[2]; ++at[2]) visit(at, load(x_, at));
    }
  }

  template <class Encode>
  void store_nibbles(const MutableTensor& codes, Encode encode) const {
    for_each([&](const Dims& at, double value) {
      const Dims byte{at[0], at[1], at[2] / 2};
      store(codes, byte, at[2] % 2 == 0 ? encode(value) : load(codes, byte) + 16 * encode(value));
    });
  }

  double low = 0;
  double high = 0;
  bool is_finite = true;

 private:
  const Tensor& x_;
  Dims first_;
  Dims end_;
};

void encode(const Patch& patch, const Dims& index, const MutableFP8& out) {
  const double exact = patch.is_finite ? fp32(patch.largest() / 448) : kNan;
  if (out.scales.dtype == DType::f32) {
    store(out.scales, index, exact);
  } else {
    int byte = exact == 0 ? 0 : 1;
    while (byte < 255 && !(std::ldexp(1.0, byte - 127) >= exact)) ++byte;
    store(out.scales, index, byte);
  }
  const double scale = fp8_scale(out.scales, index);
  patch.for_each([&](const Dims& at, double value) {
    store(out.values, at, scale > 0 ? to_e4m3(fp32(value / scale)) : 0);
  });
}

void encode(const Patch& patch, const Dims& index, const MutableNVFP4& out) {
  const double global_scale = load(out.global_scale, {0, 0, index[0]});
  int byte = global_scale > 0 ? to_e4m3(fp32(fp32(patch.largest() / 6) / global_scale)) : 0;
  if (!patch.is_finite) byte = 127;
  store(out.scales, index, byte);
  const double step = fp32(from_e4m3(byte) * global_scale);
  patch.store_nibbles(out.codes,
                      [&](double value) { return step > 0 ? to_e2m1(fp32(value / step)) : 0; });
}

void encode(const Patch& patch, const Dims& index, const MutableINT4& out) {
  const double largest_scale = out.scales.dtype == DType::bf16 ? 0x1.FEp127 : 65504;
  const double span = fp32(out.zeros ? patch.high - patch.low : 2 * patch.largest());
  store(out.scales, index, patch.is_finite ? std::min(fp32(span / 15), largest_scale) : kNan);
  const double scale = load(out.scales, index);
  const auto steps = [&](double value) { return scale > 0 ? std::rint(fp32(value / scale)) : 0; };
  const double zero = out.zeros ? std::min(steps(-patch.low), 15.0) : 8;
  if (out.zeros) store(*out.zeros, index, zero);
  patch.store_nibbles(out.codes,
                      [&](double value) { return std::clamp(steps(value) + zero, 0.0, 15.0); });
}

}  // namespace

void quantize(const Tensor& x, const MutableScaled& out) {
  core::Arguments check("reference::quantize", core::Purpose::reference);
  const Block block = core::describe_quantize(check, x, out).out.scaling.block;
  check.expect_no_overlap();
  const Dims size = extents(x);
  if (const auto* nvfp4 = std::get_if<MutableNVFP4>(&out)) {
    for (std::int64_t group = 0; group < size[0]; ++group) {
      const Patch all(x, {static_cast<int>(size[1]), static_cast<int>(size[2])}, {group, 0, 0});
      store(nvfp4->global_scale, {0, 0, group}, all.largest() / (6 * 448));
    }
  }
  const std::int64_t down = (size[1] + block.rows - 1) / block.rows;
#pragma omp parallel for if (uses_threads(size[0] * size[1] * size[2]))
  for (std::int64_t band = 0; band < size[0] * down; ++band) {
    for (Dims index{band / down, band % down, 0}; index[2] * block.cols < size[2]; ++index[2]) {
      std::visit([&](const auto& held) { encode(Patch(x, block, index), index, held); }, out);
    }
  }
}

}  // namespace nybl::reference

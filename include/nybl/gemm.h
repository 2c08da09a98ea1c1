// Matrix products. Each `workspace_size` reads no pointer and no stride of its arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "nybl/export.h"
#include "nybl/options.h"
#include "nybl/tensor.h"

namespace nybl {

/// out = x·wᵀ + bias
struct GemmArgs {
  Operand x;                     ///< [M, K]; float, or MXFP4 or FP8 like `w`
  Operand w;                     ///< [N, K]
  MutableTensor out;             ///< [M, N]
  std::optional<Tensor> bias{};  ///< [N]
};

NYBL_API void gemm(const GemmArgs& args, const Context& context, const Options& options = {});
NYBL_API std::size_t workspace_size(const GemmArgs& args, const Options& options = {});
NYBL_API std::vector<Config> configs(const GemmArgs& args);

/// Rows ends[e−1] up to ends[e] are multiplied by w[e]. Rows past the last end become zero.
/// Ends that fall or pass T are an `Error` on the CPU, and make all of `out` NaN on a GPU.
struct GroupedGemmArgs {
  Operand x;                     ///< [T, K]
  Operand w;                     ///< [E, N, K]
  Tensor ends;                   ///< i32 [E]
  MutableTensor out;             ///< [T, N]
  std::optional<Tensor> bias{};  ///< [E, N]
};

NYBL_API void grouped_gemm(const GroupedGemmArgs& args, const Context& context,
                           const Options& options = {});
NYBL_API std::size_t workspace_size(const GroupedGemmArgs& args, const Options& options = {});
NYBL_API std::vector<Config> configs(const GroupedGemmArgs& args);

/// out = alpha·x·wᵀ + beta·out. With beta 0, `out` is not read.
struct ListProblem {
  Tensor x;           ///< [M, K]
  Tensor w;           ///< [N, K]
  MutableTensor out;  ///< [M, N]
  float alpha = 1;
  float beta = 0;
};

/// All inputs share one float type, and all outputs another.
struct GemmListArgs {
  std::span<const ListProblem> problems;
};

NYBL_API void gemm_list(const GemmListArgs& args, const Context& context,
                        const Options& options = {});
NYBL_API std::size_t workspace_size(const GemmListArgs& args, const Options& options = {});
NYBL_API std::vector<Config> configs(const GemmListArgs& args);

/// A `ListProblem` as plain data, which a kernel can write. Strides are (row, column), in elements.
struct DeviceListProblem {
  const void* x;
  const void* w;
  void* out;
  std::int64_t x_strides[2];
  std::int64_t w_strides[2];
  std::int64_t out_strides[2];
  std::int32_t m;
  std::int32_t n;
  std::int32_t k;
  float alpha;
  float beta;
};

/// A list in the memory of `device`, read when the call runs there. Its entries are not checked.
struct DeviceGemmListArgs {
  const DeviceListProblem* problems = nullptr;
  std::int64_t count = 0;
  DType in_dtype = DType::bf16;
  DType out_dtype = DType::bf16;
  Device device;
};

NYBL_API void gemm_list(const DeviceGemmListArgs& args, const Context& context,
                        const Options& options = {});
NYBL_API std::size_t workspace_size(const DeviceGemmListArgs& args, const Options& options = {});

}  // namespace nybl

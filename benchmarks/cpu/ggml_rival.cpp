#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>
#include <omp.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "rivals.h"

namespace nybl::bench {
namespace {

/// GGUF's blocks: the scale, then 16 bytes of which byte j holds elements j and j + 16.
std::vector<std::uint8_t> gguf_blocks(const Gemm& gemm) {
  const auto w = std::get<MXFP4>(gemm.w.operand());
  const auto* codes = static_cast<const std::uint8_t*>(w.codes.data);
  const auto* scales = static_cast<const std::uint8_t*>(w.scales.data);
  std::vector<std::uint8_t> bytes;
  for (std::int64_t block = 0; block < gemm.shape.n * gemm.shape.k / 32; ++block) {
    const auto code = [&](int i) { return codes[block * 16 + i / 2] >> i % 2 * 4 & 15; };
    bytes.push_back(scales[block]);
    for (int j = 0; j < 16; ++j) bytes.push_back(code(j) | code(j + 16) << 4);
  }
  return bytes;
}

ggml_backend_buffer_type_t repacking_buffer_type() {
  ggml_backend_reg_t registry = ggml_backend_cpu_reg();
  const auto extra_types = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(registry, "ggml_backend_dev_get_extra_bufts"));
  for (auto* type = extra_types(ggml_backend_reg_dev_get(registry, 0)); *type != nullptr; ++type) {
    if (std::string_view(ggml_backend_buft_name(*type)) == "CPU_REPACK") return *type;
  }
  throw std::runtime_error("ggml was built without GGML_CPU_REPACK");
}

class Session {
 public:
  explicit Session(const Gemm& gemm) {
    const auto [m, n, k] = gemm.shape;
    ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    ggml_backend_cpu_set_n_threads(backend_.get(), omp_get_max_threads());
    ggml_tensor* x = ggml_new_tensor_2d(values_.get(), GGML_TYPE_F32, k, m);
    std::vector<ggml_tensor*> copies;
    for (int copy = 0; copy < gemm.copies(); ++copy) {
      copies.push_back(ggml_new_tensor_2d(weights_.get(), GGML_TYPE_MXFP4, k, n));
      graphs_.push_back(ggml_new_graph_custom(values_.get(), 8, false));
      ggml_build_forward_expand(graphs_.back(), ggml_mul_mat(values_.get(), copies.back(), x));
    }
    weight_buffer_.reset(
        ggml_backend_alloc_ctx_tensors_from_buft(weights_.get(), repacking_buffer_type()));
    value_buffer_.reset(ggml_backend_alloc_ctx_tensors(values_.get(), backend_.get()));
    // A tensor gets `extra` only if this build has vector kernels for its repacked form.
    if (copies[0]->extra == nullptr) {
      throw std::runtime_error("ggml has no vector path for these weights: build it for the host");
    }

    const std::vector<std::uint8_t> blocks = gguf_blocks(gemm);
    for (ggml_tensor* w : copies) ggml_backend_tensor_set(w, blocks.data(), 0, blocks.size());
    const MutableTensor x_view(x->data, DType::f32, {}, {m, k});
    if (const Operand rows = gemm.x.operand(); std::holds_alternative<MXFP4>(rows)) {
      dequantize(std::get<MXFP4>(rows), x_view);
    } else {
      std::ranges::copy(support::values(gemm.x.tensor()), static_cast<float*>(x->data));
    }
    run(0);
    gemm.check({ggml_graph_node(graphs_[0], -1)->data, DType::f32, {}, {m, n}}, 4e-2);
  }

  void run(int call) { ggml_backend_graph_compute(backend_.get(), graphs_[call % graphs_.size()]); }

 private:
  template <class T>
  using Owner = std::unique_ptr<T, void (*)(T*)>;
  static constexpr ggml_init_params kDescriptionsOnly{std::size_t{64} << 20, nullptr, true};

  Owner<ggml_backend> backend_{ggml_backend_cpu_init(), ggml_backend_free};
  Owner<ggml_context> weights_{ggml_init(kDescriptionsOnly), ggml_free};
  Owner<ggml_context> values_{ggml_init(kDescriptionsOnly), ggml_free};
  Owner<ggml_backend_buffer> weight_buffer_{nullptr, ggml_backend_buffer_free};
  Owner<ggml_backend_buffer> value_buffer_{nullptr, ggml_backend_buffer_free};
  std::vector<ggml_cgraph*> graphs_;
};

}  // namespace

Contender ggml_gemm(const Gemm& gemm) {
  return timed(std::max(gemm.copies(), kLeastCalls),
               [session = std::make_shared<Session>(gemm)](int call) { session->run(call); });
}

}  // namespace nybl::bench

#include "harness.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace nybl::test {

GemmSpec exact(std::int64_t m, std::int64_t n, std::int64_t k, Storage w) {
  return exact(DType::mxfp4, m, n, k, w);
}

GemmSpec exact(DType x, std::int64_t m, std::int64_t n, std::int64_t k, Storage w) {
  return {.m = m, .n = n, .k = k, .x = {x}, .w = {DType::mxfp4, w}, .data = Data::integers};
}

GemmSpec ones(std::int64_t m, std::int64_t n, std::int64_t k) {
  GemmSpec spec = exact(m, n, k);
  spec.data = Data::ones;
  return spec;
}

void fence(const Tensor& tensor, bool writable) {
  if (tensor.data == nullptr) return;
  const int size = core::byte_size(tensor.dtype);
  std::vector<const char*> elements{static_cast<const char*>(tensor.data)};
  for (int dim = 0; dim < tensor.rank; ++dim) {
    for (const char* first : std::exchange(elements, {})) {
      for (std::int64_t i = 0; i < tensor.shape[dim]; ++i) {
        elements.push_back(first + i * tensor.strides[dim] * size);
      }
    }
  }
  std::ranges::sort(elements);

  machine().memory.unmap(elements.front(), elements.back() + size - elements.front());
  const auto gap = [&](const char* a, const char* b) { return b > a + size; };
  for (auto first = elements.begin(); first != elements.end();) {
    const auto last = std::min(std::adjacent_find(first, elements.end(), gap), elements.end() - 1);
    machine().memory.map(*first, *last + size - *first, writable);
    first = last + 1;
  }
}

FencedGemm::FencedGemm(const GemmSpec& spec, Device device) : GemmCase(device, spec) {
  for (const TestTensor& input : {x.values(), x.scales(), w.values(), w.scales(), bias}) {
    fence(input.view(), false);
  }
  fence(out.view(), true);
}

std::string GemmKernel::label() const {
  const std::string type = x == DType::mxfp4 ? "" : x == DType::bf16 ? "bf16_" : "f16_";
  return type + std::to_string(m) + "x" + std::to_string(n);
}

std::ostream& operator<<(std::ostream& out, const GemmKernel& kernel) {
  return out << kernel.label();
}

std::vector<GemmKernel> kernels(bool (*keep)(const GemmKernel&)) {
  constexpr DType kFp4 = DType::mxfp4;
  std::vector<GemmKernel> all{
      {kFp4, 256, 256}, {kFp4, 256, 224},  {kFp4, 256, 192}, {kFp4, 256, 160}, {kFp4, 128, 256},
      {kFp4, 128, 128}, {kFp4, 64, 192},   {kFp4, 64, 128},  {kFp4, 64, 64},   {kFp4, 256, 32},
      {kFp4, 32, 256},  {kFp4, 32, 16, 8}, {kFp4, 16, 16, 8}};
  for (const DType x : {DType::bf16, DType::f16}) {
    all.insert(all.end(), {{x, 128, 256},
                           {x, 64, 128},
                           {x, 32, 128},
                           {x, 32, 16, 8},
                           {x, 16, 64, 8},
                           {x, 16, 16, 8}});
  }
  if (keep != nullptr) std::erase_if(all, std::not_fn(keep));
  return all;
}

std::vector<std::string> take_launches() {
  std::vector<std::string> names;
  for (const auto& launch : std::exchange(machine().launches, {})) names.push_back(launch.kernel);
  return names;
}

INSTANTIATE_TEST_SUITE_P(Gfx950, EveryTile, testing::ValuesIn(kernels()),
                         testing::PrintToStringParamName());

}  // namespace nybl::test

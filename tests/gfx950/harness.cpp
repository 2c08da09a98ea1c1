#include "harness.h"

#include <algorithm>

namespace nybl::test {

GemmSpec exact(std::int64_t m, std::int64_t n, std::int64_t k, Storage w) {
  return {
      .m = m, .n = n, .k = k, .x = {DType::mxfp4}, .w = {DType::mxfp4, w}, .data = Data::integers};
}

GemmSpec ones(std::int64_t m, std::int64_t n, std::int64_t k) {
  GemmSpec spec = exact(m, n, k);
  spec.data = Data::ones;
  return spec;
}

void fence(const Tensor& tensor, bool writable) {
  if (tensor.data == nullptr) return;
  const int size = core::byte_size(tensor.dtype);
  const std::int64_t cols = tensor.rank == 2 ? tensor.shape[1] : 1;
  std::vector<const char*> elements;
  for (std::int64_t row = 0; row < tensor.shape[0]; ++row) {
    for (std::int64_t col = 0; col < cols; ++col) {
      const std::int64_t offset = row * tensor.strides[0] + col * tensor.strides[1];
      elements.push_back(static_cast<const char*>(tensor.data) + offset * size);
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

std::vector<Config> tiles() {
  return {{256, 256}, {256, 224}, {256, 192}, {256, 160}, {128, 256}, {128, 128},
          {64, 192},  {64, 128},  {64, 64},   {256, 32},  {32, 256}};
}

std::string tile_name(const testing::TestParamInfo<Config>& info) {
  return std::to_string(*info.param.tile_m) + "x" + std::to_string(*info.param.tile_n);
}

INSTANTIATE_TEST_SUITE_P(Gfx950, EveryTile, testing::ValuesIn(tiles()), tile_name);

}  // namespace nybl::test

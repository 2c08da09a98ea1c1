#include "operands.h"

#include <algorithm>
#include <bit>

#include "hopper/launch/launcher.h"
#include "hopper/operands/packed_layout.h"
#include "support/router.h"

namespace nybl::cost_model {
namespace {

using hopper::check;

constexpr Device kGpu{DeviceType::cuda, 0};
constexpr std::size_t kBufferBytes = std::size_t{10} << 30;
constexpr std::size_t kColdBytes = 256 << 20, kMostRounds = 8;
constexpr std::size_t kActivationsAt = kBufferBytes - (std::size_t{1} << 30);

std::byte* allocate() {
  void* memory = nullptr;
  check(cudaMalloc(&memory, kBufferBytes), "allocate");
  return static_cast<std::byte*>(memory);
}

void copy_bytes(void* target, const void* source, std::size_t bytes) {
  check(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), "copy");
}

std::byte* filled_with(const support::Matrix& pattern) {
  std::byte* buffer = allocate();
  copy_bytes(buffer, pattern.tensor().data, pattern.bytes());
  for (std::size_t done = pattern.bytes(); done < kBufferBytes; done *= 2) {
    copy_bytes(buffer + done, buffer, std::min(done, kBufferBytes - done));
  }
  return buffer;
}

/// Any run of whole packed tiles is a packed matrix.
support::Matrix random_packed_tiles(support::Random& random) {
  constexpr std::int64_t kSide = hopper::kPackedSide;
  return support::Matrix::random(DType::mxfp4, {kSide, 1009 * kSide}, random,
                                 {.scales = {118, 121}})
      .copy_to(kGpu)
      .packed();
}

}  // namespace

std::istream& operator>>(std::istream& in, Shape& s) {
  return in >> s.operation >> s.weights >> s.tokens >> s.n >> s.k >> s.experts >> s.top_k;
}

Operands::Operands(cudaStream_t stream)
    : stream_(stream),
      bf16_(filled_with(support::Matrix::random(DType::bf16, {4'000'037}, random_, {0.1}))),
      mxfp4_(filled_with(random_packed_tiles(random_))),
      out_(allocate()),
      workspace_(allocate()),
      routing_(allocate()) {}

void Operands::prepare(const Shape& shape) {
  shape_ = shape;
  const std::int64_t matrices =
      (shape.is_layer() ? 3 : 1) * std::max<std::int64_t>(shape.experts, 1);
  const auto weight_bytes = static_cast<std::size_t>(2 * matrices * shape.n * shape.k);
  const auto row_bytes = static_cast<std::size_t>(2 * std::max(shape.n, shape.k));
  if (weight_bytes + kMostRounds * kColdBytes > kActivationsAt ||
      shape.out_rows() * row_bytes > kBufferBytes - kActivationsAt) {
    throw Error("the shape is too large");
  }
  if (shape.experts == 0) return;
  const support::Router router(shape.tokens, {shape.experts, shape.top_k}, random_);
  const support::Matrix& routing = shape.is_layer() ? router.ids : router.ends;
  check(cudaStreamSynchronize(stream_), "wait");
  copy_bytes(routing_, routing.tensor().data, routing.bytes());
}

Packed Operands::next_weights(std::int64_t rows, std::int64_t cols) {
  const bool is_mxfp4 = shape_.weights == "mxfp4";
  Packed w{(is_mxfp4 ? mxfp4_ : bf16_) + next_weight_,
           is_mxfp4 ? DType::mxfp4 : DType::bf16,
           kGpu,
           2,
           {rows, cols}};
  if (shape_.experts > 0) w.rank = 3, w.shape = {shape_.experts, rows, cols};
  const std::int64_t packed_tiles =
      hopper::PackedGrid(rows, cols).offset(1, 0, 0) / hopper::kPackedTileBytes;
  next_weight_ +=
      std::max<std::int64_t>(shape_.experts, 1) * packed_tiles *
      (is_mxfp4 ? hopper::kPackedTileBytes : 2 * hopper::kPackedSide * hopper::kPackedSide);
  return w;
}

void Operands::call() {
  const auto& [operation, weights, tokens, n, k, experts, top_k] = shape_;
  const Tensor x{bf16_ + kActivationsAt, DType::bf16, kGpu, {shape_.out_rows(), k}};
  const MutableTensor out{out_, DType::bf16, kGpu, {shape_.out_rows(), shape_.out_cols()}};
  const Context context{stream_, {workspace_, kBufferBytes}};
  if (operation == "gemm") {
    gemm({x, next_weights(n, k), out}, context);
  } else if (operation == "grouped_gemm") {
    grouped_gemm({x, next_weights(n, k), {routing_, DType::i32, kGpu, {experts}}, out}, context);
  } else if (!shape_.is_layer()) {
    throw Error("there is no operation " + operation);
  } else if (const FeedForward ffn{next_weights(n, k), next_weights(n, k), next_weights(k, n)};
             operation == "swiglu") {
    swiglu({x, ffn, out}, context);
  } else {
    const Tensor ids{routing_, DType::i32, kGpu, {tokens, top_k}};
    moe({x, ffn, ids, {x.data, DType::bf16, kGpu, {tokens, top_k}}, out}, context);
  }
  // Only a few experts may be read, so a round goes further than their size says.
  const std::size_t unread =
      std::max<std::int64_t>(experts / std::max<std::int64_t>(tokens * top_k, 1), 1);
  if (next_weight_ >= std::min(unread, kMostRounds) * kColdBytes) next_weight_ = 0;
}

std::vector<float> Operands::sample_of_result() {
  constexpr std::size_t kEdgeBytes = 16;
  const std::size_t rows = shape_.out_rows(), row_bytes = 2 * shape_.out_cols();
  check(cudaMemsetAsync(out_, 0xFF, rows * row_bytes, stream_), "poison the result");
  next_weight_ = 0;
  call();
  std::vector<std::uint16_t> bits(rows * kEdgeBytes);
  for (const std::size_t edge : {0, 1}) {
    check(cudaMemcpy2DAsync(&bits[edge * bits.size() / 2], kEdgeBytes,
                            out_ + edge * (row_bytes - kEdgeBytes), row_bytes, kEdgeBytes, rows,
                            cudaMemcpyDefault, stream_),
          "copy");
  }
  check(cudaStreamSynchronize(stream_), "run a plan");
  std::vector<float> values(bits.size());
  std::ranges::transform(bits, values.begin(),
                         [](std::uint32_t high) { return std::bit_cast<float>(high << 16); });
  return values;
}

}  // namespace nybl::cost_model

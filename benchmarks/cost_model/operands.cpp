#include "operands.h"

#include <algorithm>
#include <array>
#include <bit>

#include "hopper/launch/launcher.h"
#include "support/router.h"

namespace nybl::cost_model {
namespace {

using hopper::check;

constexpr Device kGpu{DeviceType::cuda, 0};
constexpr std::size_t kBufferBytes = std::size_t{6} << 30, kPlainBytes = std::size_t{2} << 30;
constexpr std::size_t kColdBytes = 160 << 20, kMostRounds = 8;

std::byte* allocate(std::size_t bytes = kBufferBytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "allocate");
  return static_cast<std::byte*>(memory);
}

void copy_bytes(void* target, const void* source, std::size_t bytes) {
  check(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), "copy");
}

void repeat(std::byte* buffer, std::size_t first_bytes, std::size_t bytes) {
  for (std::size_t done = first_bytes; done < bytes; done *= 2) {
    copy_bytes(buffer + done, buffer, std::min(done, bytes - done));
  }
}

support::Parts parts_at(DType format, const support::Shape& shape, Device device,
                        const std::vector<std::byte*>& data) {
  std::array<MutableTensor, 3> parts;
  for (std::size_t i = 0; const auto& [dtype, sizes] : support::part_shapes(format, shape)) {
    parts.at(i) = sizes.size() == 1 ? MutableTensor(data[i], dtype, device, {sizes[0]})
                                    : MutableTensor(data[i], dtype, device, {sizes[0], sizes[1]});
    ++i;
  }
  return {support::Format(format).for_shape(shape), parts[0], parts[1], parts[2]};
}

std::vector<std::byte*> random_parts(DType format, support::Random& random) {
  const support::Shape shape{1009, 1024};
  const std::vector<support::PartShape> parts = support::part_shapes(format, shape);
  std::vector<std::vector<std::byte>> host;
  std::vector<std::byte*> data;
  for (const auto& [dtype, sizes] : parts) {
    const std::int64_t count = sizes[0] * (sizes.size() == 1 ? 1 : sizes[1]);
    data.push_back(host.emplace_back(count * core::byte_size(dtype)).data());
  }
  random.fill_operand(parts_at(format, shape, {}, data), support::Distribution::of_weights(1024));
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const std::size_t bytes = i == 0 ? kPlainBytes : kPlainBytes / 16;
    copy_bytes(data[i] = allocate(bytes), host[i].data(), host[i].size());
    repeat(data[i], host[i].size(), bytes);
  }
  return data;
}

DType format_of(const std::string& weights) {
  static const std::map<std::string, DType> formats{{"bf16", DType::bf16},
                                                    {"mxfp4", DType::mxfp4},
                                                    {"fp8", DType::fp8},
                                                    {"nvfp4", DType::nvfp4},
                                                    {"int4", DType::int4}};
  const auto found = formats.find(weights.substr(0, weights.find('-')));
  if (found == formats.end()) throw Error("there is no format " + weights);
  return found->second;
}

}  // namespace

std::istream& operator>>(std::istream& in, Shape& s) {
  return in >> s.operation >> s.weights >> s.tokens >> s.n >> s.k >> s.experts >> s.top_k;
}

Operands::Operands(cudaStream_t stream)
    : stream_(stream),
      first_{allocate(2 * kBufferBytes)},
      down_{allocate()},
      x_(random_parts(DType::bf16, random_)[0]),
      out_(allocate()),
      workspace_(allocate()),
      routing_(allocate()) {}

void Operands::prepare(const Shape& shape) {
  shape_ = shape;
  const std::size_t elements =
      std::max(shape.n * shape.k, shape.out_rows() * std::max(shape.n, shape.k));
  if (2 * elements > kPlainBytes) {
    throw Error("the shape is too large");
  }
  fill(first_, shape.n, shape.k, shape.is_layer() ? 2 : 1);
  if (shape.is_layer()) fill(down_, shape.k, shape.n, 1);
  if (shape.experts == 0) return;
  const support::Router router(shape.tokens, {shape.experts, shape.top_k}, random_);
  const support::Matrix& routing = shape.is_layer() ? router.ids : router.ends;
  check(cudaStreamSynchronize(stream_), "wait");
  copy_bytes(routing_, routing.tensor().data, routing.bytes());
}

Operand Operands::plain_weights(std::int64_t rows, std::int64_t cols) {
  const DType format = format_of(shape_.weights);
  if (!plain_.contains(format)) plain_[format] = random_parts(format, random_);
  return parts_at(format, {rows, cols}, kGpu, plain_[format]).operand();
}

void Operands::fill(Weights& weights, std::int64_t rows, std::int64_t cols, int each_call) {
  const Operand plain = plain_weights(rows, cols);
  const std::size_t one = packed_size(plain);
  weights.bytes = one * std::max<std::int64_t>(shape_.experts, 1);
  if (weights.bytes > kBufferBytes / 2) throw Error("the shape is too large");
  // Only a few experts may be read, so the copies go further than their size says.
  const std::size_t unread = std::clamp<std::size_t>(
      shape_.experts / std::max<std::int64_t>(shape_.tokens * shape_.top_k, 1), 1, kMostRounds);
  weights.copies = each_call * core::ceil_div(unread * kColdBytes, weights.bytes);
  weights.first = pack(plain, {weights.buffer, one}, stream_);
  repeat(weights.buffer, one, weights.copies * weights.bytes);
  if (shape_.experts > 0)
    weights.first.rank = 3, weights.first.shape = {shape_.experts, rows, cols};
}

Packed Operands::Weights::take() {
  Packed w = first;
  w.data = buffer + next++ % copies * bytes;
  return w;
}

void Operands::call() {
  const auto& [operation, weights, tokens, n, k, experts, top_k] = shape_;
  const Tensor x{x_, DType::bf16, kGpu, {shape_.out_rows(), k}};
  const MutableTensor out{out_, DType::bf16, kGpu, {shape_.out_rows(), shape_.out_cols()}};
  const Context context{stream_, {workspace_, kBufferBytes}};
  const Options options{weights.ends_with("-fast") ? Precision::fast : Precision::full};
  if (operation == "gemm") {
    gemm({x, first_.take(), out}, context, options);
  } else if (operation == "grouped_gemm") {
    grouped_gemm({x, first_.take(), {routing_, DType::i32, kGpu, {experts}}, out}, context,
                 options);
  } else if (!shape_.is_layer()) {
    throw Error("there is no operation " + operation);
  } else if (const FeedForward ffn{first_.take(), first_.take(), down_.take()};
             operation == "swiglu") {
    swiglu({x, ffn, out}, context, options);
  } else {
    const Tensor ids{routing_, DType::i32, kGpu, {tokens, top_k}};
    moe({x, ffn, ids, {x.data, DType::bf16, kGpu, {tokens, top_k}}, out}, context, options);
  }
}

std::vector<float> Operands::sample_of_result() {
  constexpr std::size_t kEdgeBytes = 16;
  const std::size_t rows = shape_.out_rows(), row_bytes = 2 * shape_.out_cols();
  check(cudaMemsetAsync(out_, 0xFF, rows * row_bytes, stream_), "poison the result");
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

#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "nybl/error.h"
#include "support/runtime.h"

namespace nybl::support {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, or the next call would fail in its place.
  throw Error(std::string("CUDA: ") + cudaGetErrorString(status));
}

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }

std::shared_ptr<CUevent_st> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event));
  return {event, cudaEventDestroy};
}

std::shared_ptr<CUgraph_st> record_graph(const Work& work, cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph));
  return {graph, cudaGraphDestroy};
}

class CudaRuntime final : public Runtime {
 public:
  void select(int index) const override { check(cudaSetDevice(index)); }

  void* allocate(std::size_t bytes) const override {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    return memory;
  }

  void release(void* memory) const noexcept override { cudaFree(memory); }

  void copy(void* target, const void* source, std::size_t bytes) const override {
    check(cudaDeviceSynchronize());
    check(cudaMemcpy(target, source, bytes, cudaMemcpyDefault));
    check(cudaDeviceSynchronize());
  }

  void fill(void* target, std::uint8_t value, std::size_t bytes) const override {
    check(cudaDeviceSynchronize());
    check(cudaMemset(target, value, bytes));
    check(cudaDeviceSynchronize());
  }

  Stream create_stream() const override {
    // Not ordered with the default stream, so that work launched on the wrong one shows.
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
  }

  void destroy_stream(Stream stream) const noexcept override { cudaStreamDestroy(native(stream)); }
  void synchronize(Stream stream) const override { check(cudaStreamSynchronize(native(stream))); }

  double seconds(const Work& work, Stream stream) const override {
    const auto start = make_event();
    const auto stop = make_event();
    check(cudaEventRecord(start.get(), native(stream)));
    work();
    check(cudaEventRecord(stop.get(), native(stream)));
    check(cudaEventSynchronize(stop.get()));
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()));
    return milliseconds * 1e-3;
  }

  Work capture(const Work& work, Stream stream) const override {
    const auto graph = record_graph(work, native(stream));
    cudaGraphExec_t handle = nullptr;
    check(cudaGraphInstantiateWithFlags(&handle, graph.get(), 0));
    const std::shared_ptr<CUgraphExec_st> executable(handle, cudaGraphExecDestroy);
    return [executable, stream] { check(cudaGraphLaunch(executable.get(), native(stream))); };
  }
};

}  // namespace

const Runtime& cuda_runtime() {
  static const CudaRuntime runtime;
  return runtime;
}

}  // namespace nybl::support

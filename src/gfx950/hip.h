// The part of HIP that nybl uses. It is loaded at run time, so that one build serves machines with
// and without ROCm. A test compares every line with HIP's own header.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <string>

#include "nybl/error.h"

// clang-format off
#define NYBL_HIP_FUNCTIONS(X)                                                                    \
  X(hipGetErrorString, const char*(Status))                                                      \
  X(hipGetDeviceCount, Status(int*))                                                             \
  X(hipGetDevice, Status(int*))                                                                  \
  X(hipSetDevice, Status(int))                                                                   \
  X(hipDeviceGetName, Status(char*, int, int))                                                   \
  X(hipDeviceComputeCapability, Status(int*, int*, int))                                         \
  X(hipModuleLoadData, Status(Module*, const void*))                                             \
  X(hipModuleGetFunction, Status(Function*, Module, const char*))                                \
  X(hipModuleLaunchKernel, Status(Function, unsigned, unsigned, unsigned, unsigned, unsigned,    \
                                  unsigned, unsigned, Stream, void**, void**))                   \
  X(hipMalloc, Status(void**, std::size_t))                                                      \
  X(hipFree, Status(void*))                                                                      \
  X(hipMemcpy, Status(void*, const void*, std::size_t, CopyKind))                                \
  X(hipMemset, Status(void*, int, std::size_t))                                                  \
  X(hipDeviceSynchronize, Status())                                                              \
  X(hipEventCreate, Status(Event*))                                                              \
  X(hipEventDestroy, Status(Event))                                                              \
  X(hipEventRecord, Status(Event, Stream))                                                       \
  X(hipEventSynchronize, Status(Event))                                                          \
  X(hipEventElapsedTime, Status(float*, Event, Event))
// clang-format on

namespace nybl::hip {

using Status = int;
using CopyKind = int;
using Module = void*;
using Function = void*;
using Stream = void*;
using Event = void*;

inline constexpr Status kSuccess = 0;
inline constexpr Status kNoDevice = 100;
inline constexpr CopyKind kInferredFromPointers = 4;

class Runtime {
 public:
  /// Throws if HIP is not installed.
  static const Runtime& get() {
    static const Runtime runtime(open());
    return runtime;
  }

  /// Throws unless `status`, which `what` returned, is a success.
  void check(Status status, const std::string& what) const {
    if (status != kSuccess) throw Error(what + " failed: " + hipGetErrorString(status));
  }

  template <class Signature>
  using Pointer = Signature*;
#define NYBL_DECLARE(name, signature) Pointer<signature> name;
  NYBL_HIP_FUNCTIONS(NYBL_DECLARE)
#undef NYBL_DECLARE

 private:
  explicit Runtime(void* library) {
// NOLINTBEGIN(bugprone-macro-parentheses): a type cannot have them.
#define NYBL_RESOLVE(name, signature) \
  (name) = reinterpret_cast<Pointer<signature>>(find(library, #name));
    NYBL_HIP_FUNCTIONS(NYBL_RESOLVE)
#undef NYBL_RESOLVE
    // NOLINTEND(bugprone-macro-parentheses)
  }

  static void* open() {
    // A copy that is already loaded, such as torch's, comes first: it owns the caller's streams.
    for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (const char* name :
           {"libamdhip64.so.7", "/opt/rocm/lib/libamdhip64.so", "libamdhip64.so"}) {
        if (void* library = dlopen(name, mode)) return library;
      }
    }
    throw Error("the HIP library (libamdhip64.so, from ROCm 7 or later) was not found");
  }

  static void* find(void* library, const std::string& name) {
    void* symbol = dlsym(library, name.c_str());
    if (symbol == nullptr) throw Error("the HIP library has no " + name);
    return symbol;
  }
};

}  // namespace nybl::hip

// The library's own declarations of HIP, against HIP's header.

#include <gtest/gtest.h>
#include <hip/hip_runtime_api.h>

#include <type_traits>

#include "gfx950/hip.h"

namespace {

namespace hip = nybl::hip;

// With HIP's types for these names, the library's list must give HIP's exact prototypes.
using Status = hipError_t;
using CopyKind = hipMemcpyKind;
using Module = hipModule_t;
using Function = hipFunction_t;
using Stream = hipStream_t;
using Event = hipEvent_t;

template <class Signature>
using Pointer = Signature*;

TEST(HipHeader, PrototypesAndSymbolsAgree) {
  const hip::Runtime& loaded = hip::Runtime::get();
// NOLINTBEGIN(bugprone-macro-parentheses): a type cannot have them.
#define NYBL_COMPARE(name, signature)                                          \
  EXPECT_EQ(reinterpret_cast<void*>(static_cast<Pointer<signature>>(&::name)), \
            reinterpret_cast<void*>(loaded.name));
  NYBL_HIP_FUNCTIONS(NYBL_COMPARE)
#undef NYBL_COMPARE
  // NOLINTEND(bugprone-macro-parentheses)
}

template <class Ours, class Theirs>
constexpr bool kPassedAlike = sizeof(Ours) == sizeof(Theirs) &&
                              (std::is_pointer_v<Ours> ? std::is_pointer_v<Theirs>
                                                       : std::is_enum_v<Theirs>);

TEST(HipHeader, TypesArePassedAlike) {
  EXPECT_TRUE((kPassedAlike<hip::Status, Status>));
  EXPECT_TRUE((kPassedAlike<hip::CopyKind, CopyKind>));
  EXPECT_TRUE((kPassedAlike<hip::Module, Module>));
  EXPECT_TRUE((kPassedAlike<hip::Function, Function>));
  EXPECT_TRUE((kPassedAlike<hip::Stream, Stream>));
  EXPECT_TRUE((kPassedAlike<hip::Event, Event>));
}

TEST(HipHeader, ConstantsAgree) {
  EXPECT_EQ(hip::kSuccess, hipSuccess);
  EXPECT_EQ(hip::kNoDevice, hipErrorNoDevice);
  EXPECT_EQ(hip::kInferredFromPointers, hipMemcpyDefault);
}

}  // namespace

// Checks an operation's arguments and turns them into the problems that a back end takes.
// The results may still have empty outputs.
#pragma once

#include <cstdint>
#include <vector>

#include "core/arguments.h"
#include "core/problem.h"
#include "nybl/feed_forward.h"
#include "nybl/gemm.h"
#include "nybl/quantize.h"

namespace nybl::core {

GemmProblem describe(Arguments& check, const GemmArgs& args, const Options& options);
GemmProblem describe(Arguments& check, const GroupedGemmArgs& args, const Options& options);

/// Fails unless the ends, which are in host memory, never fall and never pass `rows`.
void expect_ordered_ends(const Arguments& check, const Array& ends, std::int64_t groups,
                         std::int64_t rows);

/// Leaves out the problems whose output is empty. The result points into `entries`.
ListProblems describe(Arguments& check, const GemmListArgs& args, const Options& options,
                      std::vector<DeviceListProblem>& entries);
ListProblems describe(Arguments& check, const DeviceGemmListArgs& args, const Options& options);

BlockProblem describe(Arguments& check, const SwigluArgs& args, const Options& options);
MoeProblem describe(Arguments& check, const MoeArgs& args, const Options& options);
RouteProblem describe(Arguments& check, const RouteArgs& args);

template <class Output>
struct Conversion {
  Matrix in;
  Output out;
};

Conversion<Destination> describe_quantize(Arguments& check, const Tensor& x,
                                          const MutableMXFP4& out, Rounding rounding);
Conversion<Destination> describe_quantize(Arguments& check, const Tensor& x,
                                          const MutableScaled& out);
Conversion<MutableArray> describe_dequantize(Arguments& check, const Operand& q,
                                             const MutableTensor& out);
Matrix describe_pack(Arguments& check, const Operand& w);
Conversion<Destination> describe_unpack(Arguments& check, const Packed& packed,
                                        const MutableTensor& out);
Conversion<Destination> describe_unpack(Arguments& check, const Packed& packed,
                                        const MutableMXFP4& out);
Conversion<Destination> describe_unpack(Arguments& check, const Packed& packed,
                                        const MutableScaled& out);

int rank_of(const Operand& operand);
Operand as_operand(const Scaled& q);

}  // namespace nybl::core

// What this host can do at best, on all threads.
#pragma once

namespace nybl::bench {

struct Limits {
  double bytes_per_second = 0;  ///< Reading memory.
  double fp32_ops_per_second = 0;
  double int8_ops_per_second = 0;  ///< 0 where the processor has no 8-bit product.
};

Limits measure_limits();

}  // namespace nybl::bench

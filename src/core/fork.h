// libgomp keeps a pool for each thread that starts teams. After a fork the pool's threads are gone,
// and the thread that forked would wait for them for ever. A new thread gets a new pool.
#pragma once

#include <functional>

namespace nybl::core {

/// Whether this is the thread that came through a fork.
bool survived_fork();

/// Runs `work` on a thread started since the fork, with the caller's thread count, and waits.
void run_on_deputy(const std::function<void()>& work);

}  // namespace nybl::core

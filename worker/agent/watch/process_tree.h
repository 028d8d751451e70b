// What the kernel says of this process's descendants.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <vector>

namespace ballast {

// A child that has ended, or 0. It stays unreaped.
pid_t EndedChild();
bool HasEnded(pid_t child);
// Whether it has ended, or has been sent SIGKILL.
bool IsDying(pid_t child);

std::vector<pid_t> ChildrenOf(pid_t pid);

// Of all descendants together.
struct TreeState {
  bool any_suspended = false;
  int64_t cpu_ticks = 0;
};
TreeState LookAtDescendants();

}  // namespace ballast

#pragma once

namespace ballast {

// The whole life of a rank that an agent has started.
[[noreturn]] void RunRank();

}  // namespace ballast

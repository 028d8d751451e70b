#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

namespace ballast {

// CUDA, cuBLAS, cuDNN, NCCL and Python allocate for themselves, and say only in words that they
// could not. ballast.train knows the same words.
inline bool SaysOutOfMemory(std::string_view text) {
  const std::initializer_list<std::string_view> wordings = {
      "out of memory",          "MemoryError",
      "can't allocate memory",  "DefaultCPUAllocator: not enough memory",
      "Cannot allocate memory", "std::bad_alloc",
      "_ALLOC_FAILED",          "_ALLOCATION_FAILED",
      "Failed to CUDA calloc",  "Failed to CUDA malloc"};
  return std::ranges::any_of(wordings, [&](auto words) { return text.find(words) != text.npos; });
}

}  // namespace ballast

#pragma once

#include <memory>

#include "common/base/files.h"

namespace ballast {

// Zeroed memory that lives as long as any descriptor or mapping of it.
absl::StatusOr<Fd> MakeSharedMemory(const char* name, int64_t bytes);

// Maps the first `bytes` of it, for reading and writing.
absl::StatusOr<std::shared_ptr<char>> MapSharedMemory(int fd, int64_t bytes);

}  // namespace ballast

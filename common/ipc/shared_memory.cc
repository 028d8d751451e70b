#include "common/ipc/shared_memory.h"

#include <sys/mman.h>
#include <unistd.h>

namespace ballast {

absl::StatusOr<Fd> MakeSharedMemory(const char* name, int64_t bytes) {
  Fd memory(memfd_create(name, MFD_CLOEXEC));
  if (!memory.valid() || ftruncate(memory.get(), bytes) != 0) return Errno(name);
  return memory;
}

absl::StatusOr<std::shared_ptr<char>> MapSharedMemory(int fd, int64_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) return Errno("shared memory");
  return std::shared_ptr<char>(static_cast<char*>(start), [bytes](char* at) { munmap(at, bytes); });
}

}  // namespace ballast

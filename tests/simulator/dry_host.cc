// For dry runs only. A large model's snapshots and checkpoints then hold nothing but zeros, and
// this keeps them from filling the host: they become holes.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cstring>

namespace {

constexpr size_t kLargeWriteBytes = 64 << 10;
constexpr size_t kLargeMemoryBytes = 64 << 20;
// Of a large slot, this much stays shared: its record and its header.
constexpr size_t kSharedBytes = 4 << 20;

template <typename Function>
Function* Real(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

bool IsSharedMemory(int fd) { return fcntl(fd, F_GET_SEALS) >= 0; }

bool GrowTo(int fd, off_t bytes) {
  struct stat info{};
  return fstat(fd, &info) == 0 && S_ISREG(info.st_mode) &&
         (info.st_size >= bytes || ftruncate(fd, bytes) == 0);
}

}  // namespace

extern "C" {

int fallocate(int fd, int /*mode*/, off_t offset, off_t bytes) {
  return GrowTo(fd, offset + bytes) ? 0 : -1;
}

void* mmap(void* address, size_t bytes, int protection, int flags, int fd, off_t offset) noexcept {
  static const auto kReal = Real(mmap, "mmap");
  void* mapped = kReal(address, bytes, protection, flags, fd, offset);
  // Reading a hole in shared memory would fill it.
  if (mapped != MAP_FAILED && bytes >= kLargeMemoryBytes && fd >= 0 && IsSharedMemory(fd)) {
    kReal(static_cast<char*>(mapped) + kSharedBytes, bytes - kSharedBytes, protection,
          MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  return mapped;
}

ssize_t write(int fd, const void* data, size_t bytes) {
  static const auto kReal = Real(write, "write");
  const auto* first = static_cast<const char*>(data);
  if (bytes < kLargeWriteBytes || *first != 0 || std::memcmp(first, first + 1, bytes - 1) != 0) {
    return kReal(fd, data, bytes);
  }
  struct stat info{};
  const off_t at = lseek(fd, 0, SEEK_CUR);
  const auto size = static_cast<off_t>(bytes);
  if (fstat(fd, &info) != 0 || at != info.st_size || !GrowTo(fd, at + size)) {
    return kReal(fd, data, bytes);
  }
  return lseek(fd, size, SEEK_CUR) < 0 ? -1 : size;
}

int statvfs(const char* path, struct statvfs* info) noexcept {
  static const auto kReal = Real(statvfs, "statvfs");
  const int result = kReal(path, info);
  if (result == 0) info->f_blocks = info->f_bfree = info->f_bavail = (1ULL << 50) / info->f_frsize;
  return result;
}

}  // extern "C"

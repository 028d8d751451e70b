// For dry runs only. A large model's files, snapshots and offloaded state then hold nothing that
// matters, and this keeps them from filling the host: they become holes. So the host can also claim
// more memory than it has.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): glibc's own names.
extern "C" void* __libc_memalign(size_t alignment, size_t bytes);
extern "C" void __libc_free(void* memory);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace {

constexpr size_t kLargeWriteBytes = 64 << 10;
constexpr size_t kLargeMemoryBytes = 64 << 20;
// Of a large slot, this much stays shared: its record and its header.
constexpr size_t kSharedBytes = 4 << 20;

constexpr size_t kLargeTensorBytes = 8 << 20;
constexpr size_t kHugePageBytes = 2 << 20;
constexpr int64_t kMostResidentBytes = int64_t{3} << 30;

// Turns the large stretches of memory back into zeros whenever the process holds too much.
class Sweeper {
 public:
  // Never destroyed, since memory is freed after main has returned.
  static Sweeper& Get() {
    static Sweeper& sweeper = *new Sweeper;
    return sweeper;
  }

  void Add(void* begin, size_t bytes) {
    madvise(begin, bytes, MADV_HUGEPAGE);
    const std::scoped_lock lock(mutex_);
    stretches_[begin] = bytes / kHugePageBytes * kHugePageBytes;
    // A child has no thread of its parent's.
    if (std::exchange(pid_, getpid()) != getpid()) std::thread([this] { Run(); }).detach();
  }

  void Remove(void* begin) {
    const std::scoped_lock lock(mutex_);
    stretches_.erase(begin);
  }

 private:
  [[noreturn]] void Run() {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
      int64_t pages = 0;
      std::ifstream("/proc/self/statm") >> pages >> pages;
      if (pages * getpagesize() < kMostResidentBytes) continue;
      const std::scoped_lock lock(mutex_);
      for (const auto [begin, bytes] : stretches_) madvise(begin, bytes, MADV_DONTNEED);
    }
  }

  std::recursive_mutex mutex_;
  std::map<void*, size_t> stretches_;
  pid_t pid_ = 0;
};

int64_t ClaimedBytes() {
  const char* text = std::getenv("SIMULATED_HOST_BYTES");
  return text == nullptr ? 0 : std::strtoll(text, nullptr, 10);
}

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
    Sweeper::Get().Add(static_cast<char*>(mapped) + kSharedBytes, bytes - kSharedBytes);
  }
  return mapped;
}

int munmap(void* address, size_t bytes) noexcept {
  static const auto kReal = Real(munmap, "munmap");
  if (bytes >= kLargeMemoryBytes) Sweeper::Get().Remove(static_cast<char*>(address) + kSharedBytes);
  return kReal(address, bytes);
}

// LibTorch's tensors on the host, and the simulator's pinned memory.
int posix_memalign(void** memory, size_t alignment, size_t bytes) noexcept {
  const bool is_swept = bytes >= kLargeTensorBytes && ClaimedBytes() > 0;
  *memory = __libc_memalign(is_swept ? kHugePageBytes : alignment, bytes);
  if (*memory == nullptr) return ENOMEM;
  if (is_swept) Sweeper::Get().Add(*memory, bytes);
  return 0;
}

void free(void* memory) noexcept {
  if (memory != nullptr && reinterpret_cast<uintptr_t>(memory) % kHugePageBytes == 0) {
    Sweeper::Get().Remove(memory);
  }
  __libc_free(memory);
}

long sysconf(int name) noexcept {
  static const auto kReal = Real(sysconf, "sysconf");
  return name == _SC_PHYS_PAGES && ClaimedBytes() > 0 ? ClaimedBytes() / getpagesize()
                                                      : kReal(name);
}

// Reading a hole would fill the page cache with zeros.
ssize_t pread(int fd, void* out, size_t bytes, off_t offset) {
  static const auto kReal = Real(pread, "pread");
  const off_t end = offset + static_cast<off_t>(bytes);
  struct stat info{};
  if (bytes < kLargeWriteBytes || fstat(fd, &info) != 0 || info.st_size < end) {
    return kReal(fd, out, bytes, offset);
  }
  const off_t before = lseek(fd, 0, SEEK_CUR);
  const off_t data = lseek(fd, offset, SEEK_DATA);
  const bool is_hole = data >= end || (data < 0 && errno == ENXIO);
  lseek(fd, before, SEEK_SET);
  if (!is_hole) return kReal(fd, out, bytes, offset);
  std::memset(out, 0, bytes);
  return static_cast<ssize_t>(bytes);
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

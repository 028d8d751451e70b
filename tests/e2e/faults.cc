// Preloaded into a service, it brings about what the files in the folder $FAULTS ask for:
//   unreadable  holds the end of a path, whose next open fails with EIO
//   clock       holds the seconds by which the wall clock is off
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <string_view>

namespace {

using Text = std::array<char, 1024>;

Text PathOf(const char* name) {
  Text path{};
  const char* folder = std::getenv("FAULTS");
  std::snprintf(path.data(), path.size(), "%s/%s", folder != nullptr ? folder : "", name);
  return path;
}

int Open(const char* path, int flags, mode_t mode) {
  return static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, flags, mode));
}

Text Read(const char* name) {
  const int before = errno;
  Text text{};
  if (const int fd = Open(PathOf(name).data(), O_RDONLY | O_CLOEXEC, 0); fd >= 0) {
    if (read(fd, text.data(), text.size() - 1) < 0) text = {};
    close(fd);
  }
  errno = before;
  return text;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int open(const char* path, int flags, ...) {
  va_list more;
  va_start(more, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(more, mode_t) : 0;
  va_end(more);
  const Text ending = Read("unreadable");
  if (ending[0] == 0 || !std::string_view(path).ends_with(ending.data()) ||
      unlink(PathOf("unreadable").data()) != 0) {
    return Open(path, flags, mode);
  }
  errno = EIO;
  return -1;
}

extern "C" int clock_gettime(clockid_t clock, timespec* time) noexcept {
  const auto result = static_cast<int>(syscall(SYS_clock_gettime, clock, time));
  if (clock == CLOCK_REALTIME) time->tv_sec += std::strtol(Read("clock").data(), nullptr, 10);
  return result;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// Handing open descriptors to another process, over a Unix socket.
#pragma once

#include <vector>

#include "common/base/files.h"

namespace ballast {

inline constexpr int kMostDescriptorsAtOnce = 8;

absl::Status SendDescriptors(int socket, const std::vector<int>& descriptors);
// Waits for them. Empty once the socket is closed.
std::vector<Fd> ReceiveDescriptors(int socket);

}  // namespace ballast

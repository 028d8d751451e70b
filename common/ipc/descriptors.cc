#include "common/ipc/descriptors.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>

namespace ballast {
namespace {

// Descriptors travel beside at least one byte of data. A reader of JSON passes over this one.
struct Envelope {
  char byte = ' ';
  iovec data{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMostDescriptorsAtOnce * sizeof(int))> control{};
  msghdr message{.msg_name = nullptr,
                 .msg_namelen = 0,
                 .msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size(),
                 .msg_flags = 0};
};

}  // namespace

absl::Status SendDescriptors(int socket, const std::vector<int>& descriptors) {
  if (descriptors.size() > kMostDescriptorsAtOnce)
    return absl::InternalError("Too many descriptors.");
  const size_t bytes = descriptors.size() * sizeof(int);
  Envelope envelope;
  envelope.message.msg_controllen = CMSG_SPACE(bytes);
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(bytes);
  std::memcpy(CMSG_DATA(header), descriptors.data(), bytes);
  const ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(socket, &envelope.message, MSG_NOSIGNAL));
  return sent == 1 ? absl::OkStatus() : Errno("sendmsg");
}

std::vector<Fd> ReceiveDescriptors(int socket) {
  Envelope envelope;
  std::vector<Fd> received;
  if (TEMP_FAILURE_RETRY(recvmsg(socket, &envelope.message, 0)) != 1) return received;
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  for (size_t at = 0; header != nullptr && CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
    received.emplace_back(fd);
  }
  return received;
}

}  // namespace ballast

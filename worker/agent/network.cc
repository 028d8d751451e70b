#include "worker/agent/network.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <memory>

namespace ballast {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Addresses> Resolve(const std::string& host, const char* port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port, &hints, &found); error != 0) {
    return absl::UnavailableError(absl::StrCat(host, ": ", gai_strerror(error)));
  }
  return Addresses(found, freeaddrinfo);
}

}  // namespace

absl::StatusOr<std::pair<Fd, int>> Listen(const std::string& address) {
  ASSIGN_OR_RETURN(const Addresses found, Resolve(address, "0"));
  Fd listener(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in6 bound{};  // The port lies at the same place for both families.
  socklen_t size = sizeof bound;
  if (!listener.valid() || bind(listener.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return Errno(address);
  }
  return std::pair(std::move(listener), static_cast<int>(ntohs(bound.sin6_port)));
}

absl::StatusOr<std::string> AddressTowards(const std::string& host) {
  ASSIGN_OR_RETURN(const Addresses found, Resolve(host, "1"));
  // Connecting a datagram socket only picks the route.
  const Fd probe(socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage ours{};
  socklen_t size = sizeof ours;
  auto* address = reinterpret_cast<sockaddr*>(&ours);
  std::array<char, NI_MAXHOST> text{};
  if (connect(probe.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      getsockname(probe.get(), address, &size) != 0 ||
      getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return Errno(host);
  }
  return text.data();
}

}  // namespace ballast

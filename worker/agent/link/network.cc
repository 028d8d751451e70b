#include "worker/agent/link/network.h"

#include <ifaddrs.h>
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

std::string TextOf(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size =
      address->sa_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

absl::StatusOr<std::pair<Fd, int>> Bind(const std::string& address, int port = 0) {
  ASSIGN_OR_RETURN(const Addresses found, Resolve(address, absl::StrCat(port).c_str()));
  Fd bound(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  // A restarted agent must not have to wait for its old connections to expire.
  const int reuse = port == 0 ? 0 : 1;
  setsockopt(bound.get(), SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse);
  sockaddr_in6 name{};  // The port lies at the same place for both families.
  socklen_t size = sizeof name;
  if (!bound.valid() || bind(bound.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      getsockname(bound.get(), reinterpret_cast<sockaddr*>(&name), &size) != 0) {
    return Errno(address);
  }
  return std::pair(std::move(bound), static_cast<int>(ntohs(name.sin6_port)));
}

}  // namespace

absl::StatusOr<std::pair<Fd, int>> Listen(const std::string& address, int port) {
  ASSIGN_OR_RETURN(auto bound, Bind(address, port));
  if (listen(bound.first.get(), SOMAXCONN) != 0) return Errno(address);
  return bound;
}

absl::StatusOr<std::pair<Fd, int>> ReservePort(const std::string& address) {
  ASSIGN_OR_RETURN(const Addresses found, Resolve(address, "0"));
  ASSIGN_OR_RETURN(auto bound, Bind(found->ai_family == AF_INET6 ? "::" : "0.0.0.0"));
  const int on = 1;
  setsockopt(bound.first.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  return bound;
}

absl::StatusOr<Fd> Connect(const std::string& address, int port, absl::Duration patience) {
  ASSIGN_OR_RETURN(const Addresses found, Resolve(address, absl::StrCat(port).c_str()));
  Fd connected(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const timeval limit = absl::ToTimeval(patience);
  setsockopt(connected.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  if (connect(connected.get(), found->ai_addr, found->ai_addrlen) == 0) return connected;
  const bool refused = errno == ECONNREFUSED;
  if (errno == EINPROGRESS) errno = ETIMEDOUT;
  const absl::Status why = Errno(absl::StrCat("port ", port, " of ", address));
  return refused ? absl::FailedPreconditionError(why.message())
                 : absl::UnavailableError(why.message());
}

std::string InterfaceOf(const std::string& address) {
  const absl::StatusOr<Addresses> found = Resolve(address, "0");
  ifaddrs* all = nullptr;
  if (!found.ok() || getifaddrs(&all) != 0) return "";
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(all, freeifaddrs);
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr != nullptr && TextOf(each->ifa_addr) == TextOf((*found)->ai_addr)) {
      return each->ifa_name;
    }
  }
  return "";
}

absl::StatusOr<std::string> AddressTowards(const std::string& host) {
  ASSIGN_OR_RETURN(const Addresses found, Resolve(host, "1"));
  // Connecting a datagram socket only picks the route.
  const Fd probe(socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage ours{};
  socklen_t size = sizeof ours;
  auto* address = reinterpret_cast<sockaddr*>(&ours);
  if (connect(probe.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      getsockname(probe.get(), address, &size) != 0) {
    return Errno(host);
  }
  return TextOf(address);
}

}  // namespace ballast

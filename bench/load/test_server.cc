#include "bench/load/test_server.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "common/ipc/line_channel.h"
#include "common/ipc/process.h"
#include "google/protobuf/text_format.h"

namespace ballast {

TestServer::TestServer(const Path& folder) {
  auto ends = LineChannel::Pair().value();
  MakeFolders(folder).IgnoreError();
  const File log = File::Open(folder / "log", O_WRONLY | O_CREAT).value();
  pid_ = Spawn({.arguments = {SiblingProgram("ballast-server"), "--database", folder / "db",
                              "--storage", folder / "jobs", "--listen=127.0.0.1:0",
                              "--http=127.0.0.1:0", "--ready-fd=3"},
                .descriptors = {{STDERR_FILENO, log.fd()}, {kChannelFd, ends.second.get()}}})
             .value();
  ends.second = Fd();
  if (ends.first.Receive(addresses_).value() != LineChannel::Got::kMessage)
    throw std::runtime_error(LastLines(log.path()));
  token_ = ReadTokenFile(folder / "token").value();
}

TestServer::~TestServer() {
  kill(pid_, SIGKILL);
  WaitFor(pid_);
}

int64_t TestServer::Scrape() const {
  const std::string& address = addresses_.http_address();
  sockaddr_in where{};
  where.sin_family = AF_INET;
  where.sin_port = htons(std::stoi(address.substr(address.rfind(':') + 1)));
  where.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  const Fd link(socket(AF_INET, SOCK_STREAM, 0));
  constexpr std::string_view kRequest = "GET /metrics HTTP/1.0\r\n\r\n";
  if (connect(link.get(), reinterpret_cast<sockaddr*>(&where), sizeof where) != 0 ||
      write(link.get(), kRequest.data(), kRequest.size()) < 0) {
    throw std::runtime_error("Cannot reach /metrics.");
  }
  std::string buffer(1 << 16, '\0');
  int64_t bytes = 0;
  for (ssize_t got = 0; (got = read(link.get(), buffer.data(), buffer.size())) > 0;) bytes += got;
  return bytes;
}

int64_t TestServer::PeakResidentBytes() const {
  constexpr std::string_view kPeak = "VmHWM:";
  const std::string status = ReadFile(absl::StrCat("/proc/", pid_, "/status"), 1 << 16).value();
  return std::stoll(status.substr(status.find(kPeak) + kPeak.size())) << 10;
}

v1::CreateJobRequest TypicalJob(int number) {
  v1::CreateJobRequest request;
  std::ignore =
      google::protobuf::TextFormat::ParseFromString(R"pb(
                                                      resources { ranks: 8 }
                                                      model { path: "/shared/models/Qwen3-8B" }
                                                      data { train: "/shared/data/chats/*.jsonl" }
                                                      training { steps: 100000 batch_size: 64 }
                                                    )pb",
                                                    request.mutable_spec());
  request.mutable_spec()->set_name(absl::StrCat("sweep-", number % 1000));
  request.set_request_id(RandomHex(16));
  return request;
}

v1::Plan TypicalPlan() {
  v1::Plan plan;
  plan.mutable_train()->set_rows(1'000'000);
  plan.mutable_model()->set_config_json(std::string(700, 'c'));
  return plan;
}

double Quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values.at(static_cast<size_t>(share * static_cast<double>(values.size() - 1)));
}

}  // namespace ballast

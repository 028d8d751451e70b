// ballast-bench-server: a real server under many submits, many nodes and a long history.
#include <future>
#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "bench/load/fleet.h"
#include "bench/load/history.h"
#include "common/rpc/command_line.h"

namespace ballast {
namespace {

using Stub = TestServer::Stub;

// Runs `work` for each number below `count` on `clients` connections at once.
void InParallel(const TestServer& server, int clients, int count,
                const std::function<void(Stub&, int)>& work) {
  std::atomic<int> next = 0;
  std::vector<std::future<void>> done;
  done.reserve(clients);
  for (int client = 0; client < clients; ++client) {
    done.push_back(std::async(std::launch::async, [&] {
      const auto stub = v1::Coordinator::NewStub(server.Connect());
      for (int number = 0; (number = next++) < count;) work(*stub, number);
    }));
  }
  for (std::future<void>& each : done) each.get();
}

void MeasureSubmits(const Path& folder) {
  constexpr int kClients = 32;
  constexpr int kJobs = 9000;
  const TestServer server(folder);
  const double took = Milliseconds([&] {
    InParallel(server, kClients, kJobs, [&](Stub& stub, int number) {
      server.Call(stub, &Stub::CreateJob, TypicalJob(number));
    });
  });
  absl::PrintF("%d durable submits from %d clients: %.0f a second\n", kJobs, kClients,
               1000 * kJobs / took);
}

int64_t StepsOf(const TestServer& server, const std::vector<std::string>& ids, bool least) {
  const auto stub = v1::Coordinator::NewStub(server.Connect());
  std::vector<int64_t> steps;
  v1::GetJobRequest request;
  for (const std::string& id : ids) {
    request.set_id(id);
    steps.push_back(server.Call(*stub, &Stub::GetJob, request).step());
  }
  return least ? std::ranges::min(steps) : std::accumulate(steps.begin(), steps.end(), int64_t{0});
}

void MeasureFleet(const Path& folder, int seconds) {
  constexpr int kNodes = 1024;
  constexpr int kJobs = 1000;
  constexpr int kCallsASecond = 100;
  const TestServer server(folder);
  const Fleet fleet(server, kNodes);
  std::vector<std::string> ids(kJobs);
  InParallel(server, 8, kJobs, [&](Stub& stub, int number) {
    ids[number] = server.Call(stub, &Stub::CreateJob, TypicalJob(number)).id();
  });
  while (StepsOf(server, ids, /*least=*/true) == 0) absl::SleepFor(absl::Seconds(1));

  const auto about = [&](auto request, int number) {
    request.set_id(ids[number % kJobs]);
    return request;
  };
  const std::vector<std::pair<std::string, std::function<void(Stub&, int)>>> calls = {
      {"GetJob",
       [&](Stub& stub, int number) {
         server.Call(stub, &Stub::GetJob, about(v1::GetJobRequest(), number));
       }},
      {"ListJobs",
       [&](Stub& stub, int) { server.Call(stub, &Stub::ListJobs, v1::ListJobsRequest()); }},
      {"ListSteps",
       [&](Stub& stub, int number) {
         v1::ListRecordsRequest request;
         request.set_job_id(ids[number % kJobs]);
         server.Call(stub, &Stub::ListSteps, request);
       }},
      {"ListNodes",
       [&](Stub& stub, int) { server.Call(stub, &Stub::ListNodes, v1::ListNodesRequest()); }},
      {"CreateJob",
       [&](Stub& stub, int number) { server.Call(stub, &Stub::CreateJob, TypicalJob(number)); }}};
  const int count = seconds * kCallsASecond;
  std::vector<double> times(count);
  const int64_t steps_before = StepsOf(server, ids, /*least=*/false);
  const absl::Time began = absl::Now();
  auto scrapes = std::async(std::launch::async, [&] {
    for (int second = 0; second < seconds; second += 5) {
      absl::SleepFor(began + absl::Seconds(second) - absl::Now());
      server.Scrape();
    }
  });
  InParallel(server, 16, count, [&](Stub& stub, int number) {
    // From when it was due, so that a stall counts against every call that it holds up.
    const absl::Time due = began + (absl::Seconds(number) / kCallsASecond);
    absl::SleepFor(due - absl::Now());
    calls[number % calls.size()].second(stub, number);
    times[number] = absl::ToDoubleMilliseconds(absl::Now() - due);
  });
  scrapes.get();
  const double took = absl::ToDoubleSeconds(absl::Now() - began);
  absl::PrintF(
      "%d nodes of 8 GPUs, %d running jobs, %d calls a second and a scrape every 5 s, for %d s:\n",
      kNodes, kJobs, kCallsASecond, seconds);
  absl::PrintF("  steps stored: %.0f a second\n",
               static_cast<double>(StepsOf(server, ids, /*least=*/false) - steps_before) / took);
  absl::PrintF("  all calls: median %.1f ms, p99 %.1f ms\n", Quantile(times, 0.5),
               Quantile(times, 0.99));
  for (size_t kind = 0; kind < calls.size(); ++kind) {
    std::vector<double> of_kind;
    for (size_t number = kind; number < times.size(); number += calls.size())
      of_kind.push_back(times[number]);
    absl::PrintF("  %-10s median %.1f ms, p99 %.1f ms\n", calls[kind].first, Quantile(of_kind, 0.5),
                 Quantile(of_kind, 0.99));
  }
  absl::PrintF("  the server's peak resident memory: %d MB\n",
               server.PeakResidentBytes() / 1'000'000);
}

int Main(int argc, char** argv) {
  CLI::App app("Measures a real server under many submits, many nodes and a long history.");
  std::set<std::string> parts = {"submits", "nodes", "history"};
  int seconds = 30;
  int many = 1'000'000;
  app.add_option("--part", parts, "Default: all")->check(CLI::IsMember(std::set(parts)));
  app.add_option("--seconds", seconds, "Of load on the nodes' server")->check(CLI::PositiveNumber);
  app.add_option("--jobs", many, "In the longer history")->check(CLI::PositiveNumber);
  if (const std::optional<int> done = ParseFlags(app, argc, argv)) return *done;
  RaiseDescriptorLimit();
  const Path folder = std::filesystem::temp_directory_path() / ("ballast-bench-" + RandomHex(4));
  const absl::Cleanup remove = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  };
  if (parts.contains("submits")) MeasureSubmits(folder / "submits");
  if (parts.contains("nodes")) MeasureFleet(folder / "nodes", seconds);
  if (parts.contains("history")) MeasureHistory(folder, many);
  return 0;
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) { return ballast::Guard(ballast::Main, argc, argv); }

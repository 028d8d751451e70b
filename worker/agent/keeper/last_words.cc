#include "worker/agent/keeper/last_words.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/proto_json.h"

namespace ballast {
namespace {

using Lines = std::span<const std::string_view>;
using v1::Attempt;

constexpr std::string_view kTraceback = "Traceback (most recent call last):";

bool HasAny(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](auto word) { return absl::StrContains(text, word); });
}

bool SaysOutOfMemory(std::string_view text) {
  return HasAny(text, {"out of memory", "MemoryError", "can't allocate memory",
                       "DefaultCPUAllocator: not enough memory", "Cannot allocate memory",
                       "std::bad_alloc", "_ALLOC_FAILED", "_ALLOCATION_FAILED"});
}

// Not "Connection reset by peer" alone, which a download says too.
bool SaysLostPeer(std::string_view text) {
  return HasAny(
      text, {"gloo/transport", "gloo::IoException", "Connection closed by peer", "connectFullMesh",
             "DistNetworkError", "DistStoreError", "ncclRemoteError", "remote process exited",
             "collective operation timeout", "NCCL communicator was aborted"});
}

std::string EndOf(std::string_view text, size_t bytes) {
  return AsUtf8(text.substr(text.size() - std::min(bytes, text.size())));
}

// Less what a progress bar overwrote, and the "[rank1]: " that torch.distributed adds.
std::vector<std::string_view> LinesOf(std::string_view tail) {
  std::vector<std::string_view> lines;
  for (std::string_view line : absl::StrSplit(tail, '\n', absl::SkipWhitespace())) {
    line = absl::StripTrailingAsciiWhitespace(line);
    line.remove_prefix(line.rfind('\r') + 1);
    const size_t digits_end = line.find_first_not_of("0123456789", 5);
    if (line.starts_with("[rank") && digits_end != std::string_view::npos &&
        line.substr(digits_end).starts_with("]: ")) {
      line.remove_prefix(digits_end + 3);
    }
    lines.push_back(line);
  }
  return lines;
}

v1::RankFailure Crash(std::string_view message, std::string_view traceback) {
  v1::RankFailure failure;
  failure.set_cause(Attempt::CRASH);
  failure.set_message(AsUtf8(absl::StripAsciiWhitespace(message)));
  failure.set_traceback(AsUtf8(absl::StripTrailingAsciiWhitespace(traceback)));
  return Classified(std::move(failure));
}

// Where the last traceback before `end` begins.
std::optional<size_t> TracebackBefore(Lines lines, size_t end) {
  while (end-- > 0) {
    if (lines[end].ends_with(kTraceback) && !absl::StrContains(lines[end], "Original ")) return end;
  }
  return std::nullopt;
}

// From a thread, a destructor or an exit handler: it did not end the process.
bool IsAside(Lines lines, size_t header) {
  return header > 0 && HasAny(lines[header - 1], {"Exception ignored", "Exception in thread"});
}

std::optional<v1::RankFailure> PythonException(Lines lines, size_t lines_after) {
  size_t end = lines.size();
  std::optional<size_t> header = TracebackBefore(lines, end);
  for (; header && IsAside(lines, *header); header = TracebackBefore(lines, end)) end = *header - 1;
  if (!header) return std::nullopt;
  size_t raised = *header + 1;
  while (raised < end && lines[raised].starts_with(' ')) ++raised;
  if (raised == end || end - raised - 1 > lines_after) return std::nullopt;
  size_t first = *header;
  while (first > 0 && HasAny(lines[first - 1], {"the above exception", "The above exception"})) {
    const std::optional<size_t> earlier = TracebackBefore(lines, first);
    if (!earlier) break;
    first = *earlier;
  }
  // A DataLoader or a distributed checkpoint wraps its worker's exception, which comes last.
  std::string message(lines[raised]);
  if (absl::StrContains(message, "in DataLoader worker process") || message.ends_with(':')) {
    absl::StrAppend(&message, " ", raised + 1 < end ? lines[end - 1] : "");
  }
  return Crash(message, absl::StrJoin(lines.subspan(first, end - first), "\n"));
}

std::optional<v1::RankFailure> NativeException(Lines lines) {
  for (size_t at = lines.size(); at-- > 0;) {
    if (!absl::StrContains(lines[at], "terminate called")) continue;
    const Lines rest = lines.subspan(at);
    return Crash(absl::StrJoin(rest.first(std::min<size_t>(2, rest.size())), ":"),
                 absl::StrJoin(rest, "\n"));
  }
  return std::nullopt;
}

// Python says so in one line. Shells, and the failed start of a program, have statuses for it.
bool SaysMissing(std::string_view line, int exit_code) {
  if (exit_code == 2) return absl::StrContains(line, ": can't open file ");
  if (exit_code == 1)
    return absl::StrContains(line.substr(0, line.find(' ')), "python") &&
           absl::StrContains(line, ": No module named ");
  return (exit_code == 126 || exit_code == 127) &&
         HasAny(line, {"not found", "No such file", "Permission denied", "Cannot run "});
}

}  // namespace

v1::RankFailure Classified(v1::RankFailure failure) {
  if (failure.cause() == Attempt::CRASH && SaysOutOfMemory(failure.message())) {
    failure.set_cause(Attempt::OUT_OF_MEMORY);
  }
  failure.set_lost_peer(failure.cause() == Attempt::CRASH &&
                        (failure.lost_peer() || SaysLostPeer(failure.message())));
  failure.set_message(AsUtf8(failure.message().substr(0, kMaxMessageBytes)));
  failure.set_traceback(EndOf(failure.traceback(), kMaxTracebackBytes));
  return failure;
}

std::optional<v1::RankFailure> FailureInLog(std::string_view tail, int exit_code,
                                            size_t lines_after) {
  const std::vector<std::string_view> lines = LinesOf(tail);
  if (lines.empty()) return std::nullopt;
  if (SaysMissing(lines.back(), exit_code)) {
    v1::RankFailure failure = Crash(lines.back(), "");
    failure.set_cause(Attempt::INVALID);
    return failure;
  }
  if (auto failure = PythonException(lines, lines_after)) return failure;
  return NativeException(Lines(lines).last(std::min(lines.size(), lines_after + 2)));
}

std::optional<v1::RankFailure> FailureInErrorFile(std::string_view json) {
  try {
    const nlohmann::json error = nlohmann::json::parse(json).at("message");
    const auto message = error.at("message").get<std::string>();
    return Crash(message.substr(0, message.find('\n')),
                 error.at("extraInfo").at("py_callstack").get<std::string>());
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

std::string EndOfLog(std::string_view tail) {
  constexpr size_t kLines = 10;
  const std::vector<std::string_view> lines = LinesOf(tail);
  return EndOf(absl::StrJoin(Lines(lines).last(std::min(kLines, lines.size())), "\n"),
               kMaxMessageBytes);
}

}  // namespace ballast

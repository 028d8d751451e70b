#include "worker/agent/keeper/exit_report.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/proto_json.h"
#include "common/job/out_of_memory.h"

namespace ballast {
namespace {

using Lines = std::span<const std::string_view>;
using v1::Attempt;

constexpr std::string_view kTraceback = "Traceback (most recent call last)";

bool HasAny(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](auto word) { return absl::StrContains(text, word); });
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

// The library rich, which many scripts load, draws a box around a traceback.
bool BeginsTraceback(std::string_view line) {
  if (line.starts_with("╭")) return absl::StrContains(line, kTraceback);
  return line.ends_with(absl::StrCat(kTraceback, ":")) && !absl::StrContains(line, "Original ");
}

bool IsFrame(std::string_view line) {
  return line.starts_with(' ') || line.starts_with("│") || line.starts_with("╰");
}

// Not a frame, nor what PyTorch and W&B print on the way out.
bool IsOrdinary(std::string_view line) {
  return !IsFrame(line) && !line.starts_with("frame #") && !line.starts_with("wandb:") &&
         !line.starts_with("[W") && !absl::StrContains(line, "]:[W");
}

// An exception's first line, and a later one if only that tells of memory, as NCCL's do.
std::string Gist(std::string first, Lines later) {
  const auto telling = std::ranges::find_if(
      later, [](std::string_view line) { return IsOrdinary(line) && SaysOutOfMemory(line); });
  if (telling != later.end() && !SaysOutOfMemory(first)) absl::StrAppend(&first, " ", *telling);
  return first;
}

// Where the last traceback before `end` begins.
std::optional<size_t> TracebackBefore(Lines lines, size_t end) {
  while (end-- > 0) {
    if (BeginsTraceback(lines[end])) return end;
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
  while (raised < end && IsFrame(lines[raised])) ++raised;
  if (raised == end) return std::nullopt;
  const Lines later = lines.subspan(raised + 1, end - raised - 1);
  if (std::cmp_greater(std::ranges::count_if(later, IsOrdinary), lines_after)) return std::nullopt;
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
  return Crash(Gist(message, later), absl::StrJoin(lines.subspan(first, end - first), "\n"));
}

std::optional<v1::RankFailure> NativeException(Lines lines, size_t lines_after) {
  for (size_t at = lines.size(); at-- > 0;) {
    if (!absl::StrContains(lines[at], "terminate called")) continue;
    const Lines rest = lines.subspan(at);
    const size_t said = std::min<size_t>(2, rest.size());
    const Lines later = rest.subspan(said);
    if (std::cmp_greater(std::ranges::count_if(later, IsOrdinary), lines_after)) break;
    return Crash(Gist(absl::StrJoin(rest.first(said), ":"), later), absl::StrJoin(rest, "\n"));
  }
  return std::nullopt;
}

// Python and the shells say so in one line, each with a status of its own.
bool SaysMissing(std::string_view line, int exit_code) {
  if (exit_code == 2) {
    return HasAny(line, {": can't open file ", ": 0: cannot open ", ": cd: can't cd to "});
  }
  if (exit_code == 1 && absl::StrContains(line, ": cd: ")) {
    return line.ends_with("No such file or directory");
  }
  if (exit_code == 1) {
    return absl::StrContains(line.substr(0, line.find(' ')), "python") &&
           HasAny(line, {": No module named ", ": can't find '__main__' module in "});
  }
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
  return NativeException(lines, lines_after);
}

std::optional<v1::RankFailure> FailureInErrorFile(std::string_view json) {
  try {
    const nlohmann::json error = nlohmann::json::parse(json).at("message");
    const auto message = error.at("message").get<std::string>();
    const std::vector<std::string_view> lines = absl::StrSplit(message, '\n');
    return Crash(Gist(std::string(lines.front()), lines),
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

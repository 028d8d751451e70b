#include "client/cli/logs.h"

#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/cli/output.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/job/records.h"

namespace ballast {

// How far one log has been printed.
class LogReader::Cursor {
 public:
  Cursor(const LogReader& reader, v1::ReadLogRequest request)
      : arguments_(reader.arguments_), take_(reader.take_), request_(std::move(request)) {}

  // With `last`, an unfinished line is printed too, and the log is not read again.
  absl::Status CatchUp(Client& client, bool last) {
    while (!closed_) {
      ASSIGN_OR_RETURN(const v1::ReadLogResponse piece,
                       client.Call(&Client::Stub::ReadLog, request_));
      if (piece.data().empty()) break;
      // A server that drops nothing may not say where a piece begins.
      const int64_t begin = std::max(piece.offset(), request_.offset());
      if (begin > request_.offset()) NoteGap(begin - request_.offset());
      request_.set_offset(begin + std::ssize(piece.data()));
      for (const char byte : piece.data()) Take(byte);
    }
    if (last && !line_.empty()) PrintLine();
    closed_ = last;
    return absl::OkStatus();
  }

 private:
  // A progress bar draws its line again and again, and each state is a line here.
  void Take(char byte) {
    const bool after_return = std::exchange(after_return_, byte == '\r');
    if (byte != '\n' && byte != '\r') {
      line_.push_back(byte);
    } else if (!line_.empty() || (byte == '\n' && !after_return)) {
      PrintLine();
    }
  }

  void NoteGap(int64_t bytes) {
    if (!line_.empty()) PrintLine();
    line_ = absl::StrCat("[", FormatBytes(bytes), " are left out here: the log passed its limit.]");
    PrintLine();
  }

  void PrintLine() {
    const std::string raw = AsUtf8(std::exchange(line_, {}));
    const std::string line = WithoutEscapes(raw);
    // Nested progress bars move the cursor on lines of their own.
    if (line.empty() && !raw.empty()) return;
    if (request_.source() != v1::ReadLogRequest::SOURCE_UNSPECIFIED) {
      const std::string source =
          absl::AsciiStrToLower(v1::ReadLogRequest::Source_Name(request_.source()));
      take_(arguments_.json ? nlohmann::json{{"source", source}, {"line", line}}.dump()
                            : absl::StrCat("[", source, "] ", line));
    } else if (arguments_.json) {
      take_(
          nlohmann::json{{"attempt", request_.attempt()}, {"rank", request_.rank()}, {"line", line}}
              .dump());
    } else if (arguments_.rank && (arguments_.attempt || arguments_.bare_lines)) {
      take_(line);
    } else {
      take_(absl::StrCat("[attempt ", request_.attempt(), " rank ", request_.rank(), "] ", line));
    }
  }

  // Those that set colours or move the cursor.
  static std::string WithoutEscapes(std::string line) {
    for (size_t at = line.find("\x1b["); at != std::string::npos; at = line.find("\x1b[", at)) {
      const size_t last = line.find_first_not_of("0123456789;:?", at + 2);
      line.erase(at, last == std::string::npos
                         ? last
                         : last - at + (absl::ascii_isalpha(line[last]) ? 1 : 0));
    }
    return line;
  }

  const Arguments& arguments_;
  const std::function<void(const std::string&)>& take_;
  v1::ReadLogRequest request_;
  std::string line_;
  bool after_return_ = false;
  bool closed_ = false;
};

LogReader::LogReader(Arguments arguments, std::function<void(const std::string&)> take)
    : arguments_(std::move(arguments)), take_(std::move(take)) {}

LogReader::~LogReader() = default;

LogReader::Cursor& LogReader::CursorOf(v1::ReadLogRequest::Source source, int attempt, int rank) {
  std::unique_ptr<Cursor>& cursor = cursors_[{source, attempt, rank}];
  if (cursor) return *cursor;
  v1::ReadLogRequest request;
  request.set_job_id(arguments_.id);
  request.set_source(source);
  request.set_attempt(attempt);
  request.set_rank(rank);
  return *(cursor = std::make_unique<Cursor>(*this, request));
}

absl::Status LogReader::CatchUp(Client& client, const v1::Job& job, bool last) {
  const bool all = !arguments_.attempt && !arguments_.rank;
  if (all) RETURN_IF_ERROR(CursorOf(v1::ReadLogRequest::PREPARATION, 0, 0).CatchUp(client, last));
  for (const v1::Attempt& attempt : job.attempts()) {
    const int number = attempt.number();
    for (int rank = 0; rank < attempt.ranks_size() && number >= arguments_.first_attempt; ++rank) {
      if (arguments_.attempt.value_or(number) != number || arguments_.rank.value_or(rank) != rank)
        continue;
      RETURN_IF_ERROR(CursorOf(v1::ReadLogRequest::SOURCE_UNSPECIFIED, number, rank)
                          .CatchUp(client, last || attempt.has_end_time()));
    }
  }
  return all ? CursorOf(v1::ReadLogRequest::RESCUE, 0, 0).CatchUp(client, last) : absl::OkStatus();
}

absl::Status PrintLogs(Client& client, const Arguments& arguments) {
  LogReader reader(arguments, [](const std::string& line) { Print(line); });
  while (true) {
    ASSIGN_OR_RETURN(const v1::Job job, client.GetJob(arguments.id));
    const bool last = !arguments.follow || IsStopped(job.state());
    RETURN_IF_ERROR(reader.CatchUp(client, job, last));
    if (last && !reader.found_a_log())
      return Invalid(job.id(), " has no such attempt or rank. `ballast show` lists them.");
    if (last) return absl::OkStatus();
    absl::SleepFor(absl::Milliseconds(250));
  }
}

}  // namespace ballast

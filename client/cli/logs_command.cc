// `ballast logs`: what a job's processes wrote, read through the server.
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/job/records.h"

namespace ballast {
namespace {

// How far one log has been printed.
class LogCursor {
 public:
  LogCursor(const Arguments& arguments, v1::ReadLogRequest::Source source) : arguments_(arguments) {
    request_.set_job_id(arguments.id);
    request_.set_source(source);
  }
  LogCursor(const Arguments& arguments, int attempt, int rank)
      : LogCursor(arguments, v1::ReadLogRequest::SOURCE_UNSPECIFIED) {
    request_.set_attempt(attempt);
    request_.set_rank(rank);
  }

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
    const std::string line = std::exchange(line_, {});
    if (request_.source() != v1::ReadLogRequest::SOURCE_UNSPECIFIED) {
      const std::string source =
          absl::AsciiStrToLower(v1::ReadLogRequest::Source_Name(request_.source()));
      arguments_.json ? Print(nlohmann::json{{"source", source}, {"line", AsUtf8(line)}}.dump())
                      : Print("[", source, "] ", line);
    } else if (arguments_.json) {
      Print(nlohmann::json{
          {"attempt", request_.attempt()}, {"rank", request_.rank()}, {"line", AsUtf8(line)}}
                .dump());
    } else if (arguments_.attempt && arguments_.rank) {
      Print(line);
    } else {
      Print("[attempt ", request_.attempt(), " rank ", request_.rank(), "] ", line);
    }
  }

  const Arguments& arguments_;
  v1::ReadLogRequest request_;
  std::string line_;
  bool after_return_ = false;
  bool closed_ = false;
};

}  // namespace

absl::Status PrintLogs(Client& client, const Arguments& arguments) {
  std::map<std::pair<int, int>, LogCursor> cursors;
  LogCursor preparation(arguments, v1::ReadLogRequest::PREPARATION);
  LogCursor rescue(arguments, v1::ReadLogRequest::RESCUE);
  const bool all = !arguments.attempt && !arguments.rank;
  while (true) {
    ASSIGN_OR_RETURN(const v1::Job job, client.GetJob(arguments.id));
    const bool last = !arguments.follow || IsStopped(job.state());
    if (all) RETURN_IF_ERROR(preparation.CatchUp(client, last));
    for (const v1::Attempt& attempt : job.attempts()) {
      for (int rank = 0; rank < attempt.ranks_size(); ++rank) {
        const int number = attempt.number();
        if (arguments.attempt.value_or(number) != number || arguments.rank.value_or(rank) != rank)
          continue;
        LogCursor& cursor =
            cursors.try_emplace({number, rank}, arguments, number, rank).first->second;
        RETURN_IF_ERROR(cursor.CatchUp(client, last || attempt.has_end_time()));
      }
    }
    if (all) RETURN_IF_ERROR(rescue.CatchUp(client, last));
    if (last && cursors.empty() && !all) {
      return Invalid(job.id(), " has no such attempt or rank. `ballast show` lists them.");
    }
    if (last) return absl::OkStatus();
    absl::SleepFor(absl::Milliseconds(250));
  }
}

}  // namespace ballast

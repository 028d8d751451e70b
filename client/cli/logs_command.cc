// `ballast logs`: what the ranks wrote, read through the server.
#include <map>
#include <nlohmann/json.hpp>

#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/proto_json.h"
#include "common/records.h"

namespace ballast {
namespace {

// How far one rank's log has been printed.
class LogCursor {
 public:
  LogCursor(const Arguments& arguments, int attempt, int rank) : arguments_(arguments) {
    request_.set_job_id(arguments.id);
    request_.set_attempt(attempt);
    request_.set_rank(rank);
  }

  // With `last`, an unfinished line is printed too, and the log is not read again.
  absl::Status CatchUp(Client& client, bool last) {
    while (!closed_) {
      ASSIGN_OR_RETURN(const v1::ReadLogResponse piece,
                       client.Call(&Client::Stub::ReadLog, request_));
      if (piece.data().empty()) break;
      request_.set_offset(request_.offset() + std::ssize(piece.data()));
      for (const char byte : piece.data()) byte == '\n' ? PrintLine() : line_.push_back(byte);
    }
    if (last && !line_.empty()) PrintLine();
    closed_ = last;
    return absl::OkStatus();
  }

 private:
  void PrintLine() {
    const std::string line = std::exchange(line_, {});
    if (arguments_.json) {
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
  bool closed_ = false;
};

}  // namespace

absl::Status PrintLogs(Client& client, const Arguments& arguments) {
  std::map<std::pair<int, int>, LogCursor> cursors;
  while (true) {
    ASSIGN_OR_RETURN(const v1::Job job, client.GetJob(arguments.id));
    const bool last = !arguments.follow || IsStopped(job.state());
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
    if (last && cursors.empty() && (arguments.attempt || arguments.rank)) {
      return Invalid(job.id(), " has no such attempt or rank. `ballast show` lists them.");
    }
    if (last) return absl::OkStatus();
    absl::SleepFor(absl::Milliseconds(250));
  }
}

}  // namespace ballast

// What a job's processes wrote, read through the server.
#pragma once

#include <map>
#include <memory>

#include "client/cli/commands.h"

namespace ballast {

// Goes through the logs that `arguments` picks, a line at a time.
class LogReader {
 public:
  LogReader(Arguments arguments, std::function<void(const std::string& line)> take);
  ~LogReader();

  // Takes what is new. With `last`, unfinished lines too.
  absl::Status CatchUp(Client& client, const v1::Job& job, bool last);
  bool found_a_log() const { return !cursors_.empty(); }

 private:
  class Cursor;

  Cursor& CursorOf(v1::ReadLogRequest::Source source, int attempt, int rank);

  Arguments arguments_;
  std::function<void(const std::string&)> take_;
  std::map<std::tuple<int, int, int>, std::unique_ptr<Cursor>> cursors_;
};

}  // namespace ballast
